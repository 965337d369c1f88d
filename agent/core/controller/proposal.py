"""The next record, while the leader is making up its mind."""

import itertools
import math
from typing import Any

from msgspec import Struct

from elasticd.agent.core.controller.node_tracker import NodeTracker, TrackedNode
from elasticd.agent.core.messages import NodeReport, WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, ClusterState, JobEvent, VoterSet
from elasticd.agent.core.model.faults import FaultDomain
from elasticd.agent.core.model.job import JobResult, JobState, StopReason

MAX_NAMES_SHOWN = 16
_KEPT_EVENTS = 32  # once every node has them
_MAX_EVENT_CHARS = 512 << 10  # of earlier entries that some node still lacks
_KEPT_LOST_MEMBERS = 64
# A decision with very many incidents has shorter evidence, so that the record fits the store.
_MAX_EVIDENCE_CHARS, _SHORT_EVIDENCE_CHARS = 8_000, 300
_MAX_RANKS, _MAX_REASONS = 1024, 16

ReportingNodes = list[tuple[ClusterMember, TrackedNode, NodeReport]]


class Incident(Struct, frozen=True):
    cause: str
    node: str | None
    ranks: list[int]
    evidence: str
    fault_domain: FaultDomain | None = None
    gpu: str | None = None


class Proposal:
    def __init__(self, record: ClusterState, roster: NodeTracker, now: float) -> None:
        self._base = record
        self._node_tracker = roster
        self.settings = record.settings
        self.wake_at = math.inf
        self.now = now
        self.job = record.job
        self.members = dict(record.members_by_name)
        self._new_events: list[JobEvent] = []

    @property
    def present_members(self) -> list[ClusterMember]:
        return [member for member in self.members.values() if not member.lost_reason]

    def with_reports(self, members: list[ClusterMember]) -> ReportingNodes:
        contacts = ((member, self._node_tracker.get(member.peer)) for member in members)
        return [(member, c, c.report) for member, c in contacts if c and c.report]

    def active_nodes(self) -> ReportingNodes:
        """The nodes that have begun this generation."""
        return [
            (member, contact, report)
            for member, contact, report in self.with_reports(
                [m for m in self.present_members if m.active]
            )
            if report.generation == self.job.generation
            and report.worker_state is not WorkerGroupState.IDLE
        ]

    def size_for(self, nodes: int) -> int:
        """As the settings allow, and the checkpoint that the job would resume from."""
        size, resume = self.settings.size_for(nodes), self.job.external_checkpoint
        if not (resume and resume.world_size):
            return size
        needed, rest = divmod(resume.world_size, self.settings.nproc_per_node)
        return needed if needed <= size and not rest else 0

    def member_for_rank(self, rank: int) -> ClusterMember | None:
        seat = rank // self.settings.nproc_per_node
        return next((m for m in self.members.values() if m.active and m.node_rank == seat), None)

    def wait_for(self, since: float | None, seconds: float) -> bool:
        """Is it too early? Then the leader is woken when it no longer is."""
        if since is None or self.now >= since + seconds:
            return False
        self.wake_at = min(self.wake_at, since + seconds)
        return True

    def ranks_of(self, member: ClusterMember) -> list[int]:
        return list(self.settings.ranks_of_node(member.node_rank or 0)) if member.active else []

    def update_job(self, **changes: Any) -> None:
        self.job = replace(self.job, **changes)

    def update_member(self, name: str, /, **changes: Any) -> None:
        self.members[name] = replace(self.members[name], **changes)

    def log_event(self, kind: str, /, **details: Any) -> None:
        earlier = self._new_events or self._base.events
        number = earlier[-1].number + 1 if earlier else 1
        entry = JobEvent(number, round(self.now, 6), kind, self.job.generation, details)
        self._new_events.append(entry)

    def log_incident(self, fault: Incident, action: str) -> None:
        evidence = fault.evidence
        limit = (
            _MAX_EVIDENCE_CHARS if len(self._new_events) < _KEPT_EVENTS else _SHORT_EVIDENCE_CHARS
        )
        if len(evidence) > limit:
            half = limit // 2
            evidence = f"{evidence[:half]}\n[...]\n{evidence[-half:]}"
        steps = [
            c.telemetry.step for _, c, _ in self.active_nodes() if c.telemetry.step is not None
        ]
        self.log_event(
            "incident",
            cause=fault.cause,
            node=fault.node,
            ranks=fault.ranks[:_MAX_RANKS],
            action=action,
            evidence=evidence,
            blame=fault.fault_domain and fault.fault_domain.value,
            gpu=fault.gpu,
            step=max(steps, default=None),
        )

    def mark_running(self) -> None:
        why_cold = next((r.cold_reason for _, _, r in self.active_nodes() if r.cold_reason), None)
        self.log_event(
            "generation",
            world_size=self.job.node_count * self.settings.nproc_per_node,
            node_count=self.job.node_count,
            start="cold" if why_cold else "warm",
            cold_reason=why_cold if self.job.restarts else None,
            **self._restart_mode_details(),
        )
        self.update_job(state=JobState.RUNNING, reason="the workers are running")

    def _restart_mode_details(self) -> dict[str, Any]:
        """For a job whose function is restartable: which ranks kept their process, or why not."""
        seated = [
            (self.ranks_of(member), report.restart_modes)
            for member, _, report in self.active_nodes()
        ]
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

    def halt_generation(self, reason: str, how: StopReason) -> None:
        if self.job.live:
            self.update_job(live=False, stop_reason=how, state=JobState.RECOVERING, reason=reason)
            self.update_job(suspected_hang=None, graceful_stop_reason=None)

    def end_job(self, verdict: JobResult) -> None:
        """It becomes the verdict once nothing is left to save."""
        self.update_job(
            live=False, graceful_stop_reason=None, pending_result=self.job.pending_result or verdict
        )

    def build(self) -> ClusterState | None:
        """Returns None if nothing has changed."""
        base = self._base
        lost = [name for name, member in self.members.items() if member.lost_reason]
        for name in lost[:-_KEPT_LOST_MEMBERS]:
            del self.members[name]
        voters = VoterSet(
            tuple(member.peer.name for member in self.present_members), base.leader.name
        )
        members = tuple(self.members.values())
        if not voters.names:
            voters = base.voters
        is_unchanged = (self.job, members, voters) == (base.job, base.members, base.voters)
        if is_unchanged and not self._new_events:
            return None
        return replace(
            base,
            version=replace(base.version, index=base.version.index + 1),
            job=self.job,
            members=members,
            events=(*self._retained_events(), *self._new_events),
            voters=voters,
            former_voters=None if voters == base.voters else base.voters,
        )

    def _retained_events(self) -> tuple[JobEvent, ...]:
        """Returns those to carry over. A node that skips a record finds its entries in the next."""
        entries = self._base.events
        kept = max(0, _KEPT_EVENTS - len(self._new_events))
        if len(entries) > kept and not self._is_base_replicated():
            sizes = itertools.accumulate(len(repr(entry)) for entry in reversed(entries))
            kept = max(kept, sum(size <= _MAX_EVENT_CHARS for size in sizes))
        return entries[max(0, len(entries) - kept) :]

    def _is_base_replicated(self) -> bool:
        contacts = (self._node_tracker.get(member.peer) for member in self.present_members)
        return all(
            contact and contact.accepted_version == self._base.version and contact.is_committed
            for contact in contacts
        )
