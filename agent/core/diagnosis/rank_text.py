"""Phrases about lists of ranks, for the evidence of a hang."""

from collections.abc import Iterable, Sequence

from elasticd.agent.core.model.telemetry import StalledRank

_MAX_RANKS_SHOWN = 8


def format_ranks(ranks: Sequence[int]) -> str:
    """Returns, for example, "rank 3" or "ranks 0, 1"."""
    noun = "ranks" if len(ranks) > 1 else "rank"
    shown = ", ".join(map(str, ranks[:_MAX_RANKS_SHOWN]))
    hidden_count = len(ranks) - _MAX_RANKS_SHOWN
    return f"{noun} {shown} and {hidden_count} more" if hidden_count > 0 else f"{noun} {shown}"


def rank_numbers(ranks: Iterable[StalledRank]) -> list[int]:
    return sorted({stalled.rank for stalled in ranks})


def name_ranks(ranks: Iterable[StalledRank]) -> str:
    return format_ranks(rank_numbers(ranks))


def ranks_are(ranks: Sequence[StalledRank]) -> str:
    """Returns, for example, "rank 3 is" or "ranks 0, 1 are"."""
    return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def ranks_wait(ranks: Sequence[StalledRank]) -> str:
    """Returns, for example, "rank 3 waits" or "ranks 0, 1 wait"."""
    return f"{name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'}"


def at_location(ranks: Sequence[StalledRank]) -> str:
    """Returns " at " and the first rank's source location, or "" if that is unknown."""
    return f" at {ranks[0].location}" if ranks[0].location else ""
