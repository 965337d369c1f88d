"""The next record, while the leader is making up its mind."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from elasticd.agent.core.messages import Phase, Report
from elasticd.agent.core.record import Electorate, Entry, Halt, JobState, Member, Record, Verdict
from elasticd.agent.core.roster import Contact, Roster
from elasticd.agent.core.signs import Blame

NAMES_SHOWN = 16
_KEPT_ENTRIES = 32  # once every node has them
_MAX_ENTRY_CHARS = 512 << 10  # of earlier entries that some node still lacks
_KEPT_LOST = 64
# A decision with very many incidents has shorter evidence, so that the record fits the store.
_MAX_EVIDENCE, _SHORT_EVIDENCE = 8_000, 300
_MAX_RANKS, _MAX_REASONS = 1024, 16

Seated = list[tuple[Member, Contact, Report]]


@dataclass(frozen=True)
class Fault:
    cause: str
    node: str | None
    ranks: list[int]
    evidence: str
    blame: Blame | None = None
    gpu: str | None = None


class Draft:
    def __init__(self, record: Record, roster: Roster, now: float) -> None:
        self._base = record
        self._roster = roster
        self.settings = record.settings
        self.wake_at = math.inf
        self.now = now
        self.job = record.job
        self.members = dict(record.by_name)
        self._new_entries: list[Entry] = []

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members.values() if not member.lost]

    def reporting(self, members: list[Member]) -> Seated:
        contacts = ((member, self._roster.of(member.peer)) for member in members)
        return [(member, c, c.report) for member, c in contacts if c and c.report]

    def seated(self) -> Seated:
        """The nodes that have begun this generation."""
        return [
            (member, contact, report)
            for member, contact, report in self.reporting([m for m in self.present if m.active])
            if report.generation == self.job.generation and report.phase is not Phase.IDLE
        ]

    def size_for(self, nodes: int) -> int:
        """As the settings allow, and the checkpoint that the job would resume from."""
        size, resume = self.settings.size_for(nodes), self.job.resume
        if not (resume and resume.world_size):
            return size
        needed, rest = divmod(resume.world_size, self.settings.nproc_per_node)
        return needed if needed <= size and not rest else 0

    def holder_of(self, rank: int) -> Member | None:
        seat = rank // self.settings.nproc_per_node
        return next((m for m in self.members.values() if m.active and m.seat == seat), None)

    def wait(self, since: float | None, seconds: float) -> bool:
        """Is it too early? Then the leader is woken when it no longer is."""
        if since is None or self.now >= since + seconds:
            return False
        self.wake_at = min(self.wake_at, since + seconds)
        return True

    def ranks_of(self, member: Member) -> list[int]:
        return list(self.settings.ranks_at(member.seat or 0)) if member.active else []

    def update(self, **changes: Any) -> None:
        self.job = replace(self.job, **changes)

    def change(self, name: str, /, **changes: Any) -> None:
        self.members[name] = replace(self.members[name], **changes)

    def note(self, kind: str, /, **details: Any) -> None:
        earlier = self._new_entries or self._base.entries
        number = earlier[-1].number + 1 if earlier else 1
        entry = Entry(number, round(self.now, 6), kind, self.job.generation, details)
        self._new_entries.append(entry)

    def incident(self, fault: Fault, action: str) -> None:
        evidence = fault.evidence
        limit = _MAX_EVIDENCE if len(self._new_entries) < _KEPT_ENTRIES else _SHORT_EVIDENCE
        if len(evidence) > limit:
            half = limit // 2
            evidence = f"{evidence[:half]}\n[...]\n{evidence[-half:]}"
        steps = [c.vitals.step for _, c, _ in self.seated() if c.vitals.step is not None]
        self.note(
            "incident",
            cause=fault.cause,
            node=fault.node,
            ranks=fault.ranks[:_MAX_RANKS],
            action=action,
            evidence=evidence,
            blame=fault.blame and fault.blame.value,
            gpu=fault.gpu,
            step=max(steps, default=None),
        )

    def announce(self) -> None:
        why_cold = next((r.cold_reason for _, _, r in self.seated() if r.cold_reason), None)
        self.note(
            "generation",
            world_size=self.job.size * self.settings.nproc_per_node,
            node_count=self.job.size,
            start="cold" if why_cold else "warm",
            cold_reason=why_cold if self.job.restarts else None,
            **self._paths(),
        )
        self.update(state=JobState.RUNNING, reason="the workers are running")

    def _paths(self) -> dict[str, Any]:
        """For a job whose function is restartable: which ranks kept their process, or why not."""
        seated = [(self.ranks_of(member), report.paths) for member, _, report in self.seated()]
        if not any(paths.kept or paths.replaced for _, paths in seated):
            return {}
        kept, replaced = [], dict[str, list[int]]()
        for ranks, paths in seated:
            reasons = dict(paths.replaced)
            for local, rank in enumerate(ranks):
                if local in paths.kept:
                    kept.append(rank)
                elif len(replaced) < _MAX_REASONS:
                    replaced.setdefault(reasons.get(local, "it was new to its node"), []).append(
                        rank
                    )
        return {
            "kept": sorted(kept)[:_MAX_RANKS],
            "kept_count": len(kept),
            "replaced": {why: sorted(ranks)[:_MAX_RANKS] for why, ranks in replaced.items()},
        }

    def halt(self, reason: str, how: Halt) -> None:
        if self.job.live:
            self.update(live=False, halt=how, state=JobState.RECOVERING, reason=reason)
            self.update(suspect=None, winding_down=None)

    def end(self, verdict: Verdict) -> None:
        """It becomes the verdict once nothing is left to save."""
        self.update(live=False, winding_down=None, ending=self.job.ending or verdict)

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
        is_unchanged = (self.job, members, voters) == (base.job, base.members, base.voters)
        if is_unchanged and not self._new_entries:
            return None
        return replace(
            base,
            stamp=replace(base.stamp, serial=base.stamp.serial + 1),
            job=self.job,
            members=members,
            entries=(*self._earlier_entries(), *self._new_entries),
            voters=voters,
            former=None if voters == base.voters else base.voters,
        )

    def _earlier_entries(self) -> tuple[Entry, ...]:
        """Returns those to carry over. A node that skips a record finds its entries in the next."""
        entries = self._base.entries
        kept = max(0, _KEPT_ENTRIES - len(self._new_entries))
        if len(entries) > kept and not self._all_have_the_base():
            sizes = itertools.accumulate(len(repr(entry)) for entry in reversed(entries))
            kept = max(kept, sum(size <= _MAX_ENTRY_CHARS for size in sizes))
        return entries[max(0, len(entries) - kept) :]

    def _all_have_the_base(self) -> bool:
        contacts = (self._roster.of(member.peer) for member in self.present)
        return all(
            contact and contact.accepted == self._base.stamp and contact.knows_commit
            for contact in contacts
        )
