"""The next record, while the leader is making up its mind."""

from dataclasses import replace
from typing import Any

from elasticd.agent.core.record import Electorate, Entry, JobState, Member, Record, Verdict

_KEPT_ENTRIES = 32
_KEPT_LOST = 64
_MAX_EVIDENCE = 8_000


class Draft:
    def __init__(self, record: Record, now: float) -> None:
        self._base = record
        self.now = now
        self.job = record.job
        self.members = dict(record.by_name)
        self._entries = record.entries

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members.values() if not member.lost]

    def ranks_of(self, member: Member) -> list[int]:
        workers = self._base.settings.nproc_per_node
        first = (member.seat or 0) * workers
        return list(range(first, first + workers)) if member.active else []

    def update(self, **changes: Any) -> None:
        self.job = replace(self.job, **changes)

    def note(self, kind: str, /, **details: Any) -> None:
        number = self._entries[-1].number + 1 if self._entries else 1
        entry = Entry(number, round(self.now, 6), kind, self.job.generation, details)
        self._entries = (*self._entries[1 - _KEPT_ENTRIES :], entry)

    def incident(self, cause: str, node: str, ranks: list[int], action: str, evidence: str) -> None:
        if len(evidence) > _MAX_EVIDENCE:
            half = _MAX_EVIDENCE // 2
            evidence = f"{evidence[:half]}\n[...]\n{evidence[-half:]}"
        self.note("incident", cause=cause, node=node, ranks=ranks, action=action, evidence=evidence)

    def halt(self, reason: str, patient: bool = False) -> None:
        if self.job.live:
            self.update(live=False, patient=patient, state=JobState.RECOVERING, reason=reason)

    def end(self, verdict: Verdict) -> None:
        self.update(live=False, verdict=verdict, state=verdict.state, reason=verdict.reason)

    def finish(self) -> Record | None:
        """Returns None if nothing has changed."""
        base = self._base
        lost = [name for name, member in self.members.items() if member.lost]
        for name in lost[:-_KEPT_LOST]:
            del self.members[name]
        voters = Electorate(tuple(member.peer.name for member in self.present), base.leader.name)
        members = tuple(self.members.values())
        if not voters.names:
            voters = base.voters
        changes = (self.job, members, self._entries, voters)
        if changes == (base.job, base.members, base.entries, base.voters):
            return None
        return replace(
            base,
            stamp=replace(base.stamp, serial=base.stamp.serial + 1),
            job=self.job,
            members=members,
            entries=self._entries,
            voters=voters,
            former=None if voters == base.voters else base.voters,
        )
