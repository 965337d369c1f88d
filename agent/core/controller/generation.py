"""As the leader: when the next generation forms, and of which nodes."""

from collections.abc import Sequence

from elasticd.agent.core.controller.external_resume import ExternalResume
from elasticd.agent.core.controller.graceful_stop import GracefulStop
from elasticd.agent.core.controller.node_tracker import NodeTracker, TrackedNode
from elasticd.agent.core.controller.proposal import MAX_NAMES_SHOWN, Proposal, ReportingNodes
from elasticd.agent.core.controller.recovery.failure_handler import not_restarted_result
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.messages import WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.job import EXIT_FAILED, JobResult, JobState, StopReason
from elasticd.agent.core.model.policy import AgentPolicy

# A joiner may keep a larger generation waiting while it warms up, or while more keep coming.
MAX_JOIN_BATCH_S = 60.0
FIRST_REJOIN_BACKOFF_S, MAX_REJOIN_BACKOFF_S = 10.0, 600.0


class GenerationPlanner:
    def __init__(
        self,
        policy: AgentPolicy,
        roster: NodeTracker,
        plans: GracefulStop,
        scout: ExternalResume,
        timeline: RecoveryTimer,
    ) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._node_tracker = roster
        self._graceful_stop = plans
        self._external_resume = scout
        self._recovery_timer = timeline
        self._too_few_nodes_since: float | None = None

    def scale_up_if_possible(self, draft: Proposal) -> None:
        job = draft.job
        if (
            job.state is not JobState.RUNNING
            or job.graceful_stop_reason
            or job.node_count == self._settings.max_nodes
            or not job.may_restart(self._settings)
        ):
            return
        if any(
            report.worker_state is not WorkerGroupState.RUNNING
            for _, _, report in draft.active_nodes()
        ):
            return  # it is about to end, one way or the other
        joiners = [
            one
            for one in self._ready_nodes(draft)
            if not self._is_in_rejoin_backoff(draft, *one[:2])
        ]
        size = draft.size_for(job.node_count + len(joiners))
        if size > job.node_count and not self._is_batching_joins(draft, joiners, size):
            draft.log_event("growing", node_count=size)
            self._graceful_stop.begin(draft, f"growing from {job.node_count} to {size} nodes")

    def start_next_if_ready(self, draft: Proposal) -> None:
        job = draft.job
        if job.live or self._policy.is_idle or job.is_stop_requested:
            return
        is_final = job.has_started and not job.may_restart(self._settings)
        # After a planned halt, the other nodes may be about to get the same signal to stop.
        if is_final and job.stop_reason is not StopReason.PLANNED:
            draft.end_job(not_restarted_result(job.reason))
            return
        ready = self._ready_nodes(draft)
        answered = {member.peer.name for member, _, _ in ready}
        for member in draft.present_members:
            # A node that trained must have stopped. A spare only gets time to find a new leader.
            if member.peer.name not in answered and (
                member.active
                or (
                    not member.quarantine
                    and draft.wait_for(self._node_tracker.leading_since, self._settings.heartbeat_s)
                )
            ):
                return
        if job.paused:
            self._too_few_nodes_since = None  # a pause is no wait for nodes
            draft.update_job(state=JobState.PAUSED, reason="`elasticctl resume` goes on")
            return
        if ready and not self._external_resume.ensure_recent_scan(draft, "launch"):
            return
        steady = [one for one in ready if not self._is_in_rejoin_backoff(draft, *one[:2])]
        ready = steady if draft.size_for(len(steady)) else ready
        size = draft.size_for(len(ready))
        if not size:
            self._wait_for_nodes(draft, len(ready))
            return
        self._too_few_nodes_since = None
        if is_final:
            draft.end_job(not_restarted_result("a node has left the job"))
            return
        gathering = job.state is JobState.WAITING or not job.has_started
        if gathering and self._is_batching_joins(draft, ready, size):
            draft.update_job(state=JobState.WAITING, reason="giving more nodes a moment to join")
        elif not draft.wait_for(self._recovery_timer.backoff_until, 0):
            self._start_generation(draft, ready, size)

    def _start_generation(self, draft: Proposal, ready: ReportingNodes, size: int) -> None:
        job = draft.job
        seats = assign_node_ranks([member for member, _, _ in ready], size)
        for name, member in draft.members.items():
            if name in seats or member.active:
                draft.members[name] = replace(
                    member, active=name in seats, node_rank=seats.get(name)
                )
        first, _, report = next(one for one in ready if seats.get(one[0].peer.name) == 0)
        draft.update_job(
            generation=job.generation + 1,
            restarts=job.restarts + 1,
            live=True,
            node_count=size,
            store_address=f"{first.peer.host}:{report.store_port}",
            state=JobState.RECOVERING if job.has_started else JobState.STARTING,
            reason="starting the workers",
            command=None,
            resumed_from=None,
            restored_from=None,
        )
        self._recovery_timer.generation_started_at = draft.now

    def _wait_for_nodes(self, draft: Proposal, ready: int) -> None:
        if self._too_few_nodes_since is None:
            self._too_few_nodes_since = draft.now
        lost = [name for name, member in draft.members.items() if member.lost_reason][
            -MAX_NAMES_SHOWN:
        ]
        have = f"{ready} of the {self._settings.min_nodes} nodes that the job needs"
        if (resume := draft.job.external_checkpoint) and resume.world_size:
            workers = f"{ready * self._settings.nproc_per_node} workers"
            have = f"{workers}, and the ZeRO shards of {resume.path} need {resume.world_size}"
        have += f" (lost: {', '.join(lost)})" if lost else ""
        confined = [member.peer.name for member in draft.present_members if member.quarantine]
        have += f" (quarantined: {', '.join(confined[:MAX_NAMES_SHOWN])})" if confined else ""
        timeout_s = self._policy.join_timeout_s
        if not draft.wait_for(self._too_few_nodes_since, timeout_s):
            reason = f"only {have} after {timeout_s:g} s: --rdzv-conf join_timeout=N waits longer"
            draft.end_job(JobResult(JobState.FAILED, EXIT_FAILED, reason))
        elif (
            ready + len(confined) == len(draft.present_members)
            and draft.job.reason != f"has {have}"
        ):
            draft.update_job(state=JobState.WAITING, reason=f"has {have}")
            draft.log_event("waiting", reason=draft.job.reason, seconds=timeout_s)

    def _is_batching_joins(self, draft: Proposal, joiners: ReportingNodes, size: int) -> bool:
        arrivals = [contact.added_at for _, contact, _ in joiners]
        if not draft.wait_for(min(arrivals), max(MAX_JOIN_BATCH_S, self._policy.last_call_s)):
            return False
        if draft.job.live and any(report.is_preloading for _, _, report in joiners):
            return True
        more_could_help = size < self._settings.max_nodes
        return more_could_help and draft.wait_for(max(arrivals), self._policy.last_call_s)

    def _is_in_rejoin_backoff(
        self, draft: Proposal, member: ClusterMember, contact: TrackedNode
    ) -> bool:
        """A node that keeps getting lost has to stay a while before the job depends on it."""
        if member.active or member.loss_count < 2:
            return False
        hold_s = min(
            MAX_REJOIN_BACKOFF_S, FIRST_REJOIN_BACKOFF_S * 2 ** min(member.loss_count - 2, 16)
        )
        return draft.wait_for(contact.added_at, hold_s)

    def _ready_nodes(self, draft: Proposal) -> ReportingNodes:
        """The nodes that could start a generation now. A spare that has missed beats could not."""
        recently = draft.now - self._settings.node_timeout / 2
        return [
            (member, contact, report)
            for member, contact, report in draft.with_reports(draft.present_members)
            if report.store_port is not None
            and report.generation == draft.job.generation
            and not (report.leave_reason or member.drain_reason or member.quarantine)
            and not report.snapshot_report.is_checksumming
            and not (member.active and draft.job.live)
            and contact.last_heartbeat_at > recently
        ]


def assign_node_ranks(candidates: Sequence[ClusterMember], size: int) -> dict[str, int]:
    """Those who train stay on. Each gets the rank it asked for, else the one it had, if it can."""
    chosen = sorted(candidates, key=lambda m: (not m.active, m.node_rank is None, m.node_rank))[
        :size
    ]
    seats: dict[str, int] = {}
    free = dict.fromkeys(range(size))
    wishes = [(member, member.peer.requested_node_rank) for member in chosen]
    wishes += [(member, member.node_rank) for member in chosen]
    for member, wish in wishes:
        if member.peer.name not in seats and wish is not None and wish in free:
            seats[member.peer.name] = wish
            del free[wish]
    unseated = [member.peer.name for member in chosen if member.peer.name not in seats]
    return seats | dict(zip(unseated, free, strict=True))
