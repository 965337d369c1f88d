"""Gives each node of a generation its node rank."""

from collections.abc import Sequence

from elasticd.agent.core.record import Member


def seat(candidates: Sequence[Member], size: int) -> dict[str, int]:
    """Those who train stay on. Each gets the rank it asked for, else the one it had, if it can."""
    chosen = sorted(candidates, key=lambda m: (not m.active, m.seat is None, m.seat))[:size]
    seats: dict[str, int] = {}
    free = dict.fromkeys(range(size))
    wishes = [(member, member.peer.wanted_seat) for member in chosen]
    wishes += [(member, member.seat) for member in chosen]
    for member, wish in wishes:
        if member.peer.name not in seats and wish is not None and wish in free:
            seats[member.peer.name] = wish
            del free[wish]
    unseated = [member.peer.name for member in chosen if member.peer.name not in seats]
    return seats | dict(zip(unseated, free, strict=True))
