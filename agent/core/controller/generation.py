"""Decides when the next generation starts, which nodes it has, and their node ranks."""

from collections.abc import Sequence

from elasticd.agent.core.controller.external_resume import ExternalResume
from elasticd.agent.core.controller.graceful_stop import GracefulStop
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.controller.proposal import MAX_NAMES_SHOWN, Proposal, ReportingNode
from elasticd.agent.core.controller.recovery.failure_handler import not_restarted_result
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.messages import WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.job import JobState, StopReason
from elasticd.agent.core.model.policy import AgentPolicy

# The longest that a new node can delay a generation, by preloading or because more keep coming.
MAX_JOIN_BATCH_S = 60.0
FIRST_REJOIN_BACKOFF_S = 10.0
MAX_REJOIN_BACKOFF_S = 600.0


class GenerationPlanner:
    def __init__(
        self,
        policy: AgentPolicy,
        node_tracker: NodeTracker,
        graceful_stop: GracefulStop,
        external_resume: ExternalResume,
        recovery_timer: RecoveryTimer,
    ) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._node_tracker = node_tracker
        self._graceful_stop = graceful_stop
        self._external_resume = external_resume
        self._recovery_timer = recovery_timer
        self._too_few_nodes_since: float | None = None

    def scale_up_if_possible(self, proposal: Proposal) -> None:
        """Stops a running generation gracefully if a larger one can follow it."""
        job = proposal.job
        if (
            job.state is not JobState.RUNNING
            or job.graceful_stop_reason
            or job.node_count == self._settings.max_nodes
            or not job.may_restart(self._settings)
        ):
            return
        states = (node.report.worker_state for node in proposal.active_nodes())
        if any(state is not WorkerGroupState.RUNNING for state in states):
            return  # the generation is about to finish or fail
        joiners = _without_rejoin_backoff(proposal, self._ready_nodes(proposal))
        size = proposal.size_for(job.node_count + len(joiners))
        if size > job.node_count and not self._is_batching_joins(proposal, joiners, size):
            proposal.log_event({"type": "growing", "node_count": size})
            self._graceful_stop.begin(proposal, f"growing from {job.node_count} to {size} nodes")

    def start_next_if_ready(self, proposal: Proposal) -> None:
        """Starts a generation, or sets the job's state to what it is waiting for."""
        job = proposal.job
        if job.live or self._policy.is_idle or job.is_stop_requested:
            return
        cannot_restart = job.has_started and not job.may_restart(self._settings)
        # After a planned halt, wait: the other nodes may be about to get the same signal to stop.
        if cannot_restart and job.stop_reason is not StopReason.PLANNED:
            proposal.end_job(not_restarted_result(job.reason))
            return
        ready = self._ready_nodes(proposal)
        if self._awaits_members(proposal, ready):
            return
        if job.paused:
            self._too_few_nodes_since = None  # a pause does not count toward the join timeout
            proposal.update_job(state=JobState.PAUSED, reason="run `elasticctl resume` to continue")
            return
        if ready and not self._external_resume.ensure_recent_scan(proposal, "launch"):
            return
        stable = _without_rejoin_backoff(proposal, ready)
        if proposal.size_for(len(stable)):
            ready = stable
        size = proposal.size_for(len(ready))
        if not size:
            self._wait_for_nodes(proposal, len(ready))
            return
        self._too_few_nodes_since = None
        if cannot_restart:
            proposal.end_job(not_restarted_result("a node has left the job"))
            return
        is_gathering = job.state is JobState.WAITING or not job.has_started
        if is_gathering and self._is_batching_joins(proposal, ready, size):
            proposal.update_job(state=JobState.WAITING, reason="giving more nodes a moment to join")
        elif not proposal.is_waiting(self._recovery_timer.backoff_until, 0):
            self._start_generation(proposal, ready, size)

    def _awaits_members(self, proposal: Proposal, ready: list[ReportingNode]) -> bool:
        """Returns True while an active node is not ready, or a spare may still find this leader."""
        ready_names = {node.name for node in ready}
        leading_since = self._node_tracker.leading_since
        for member in proposal.present_members:
            if member.peer.name in ready_names:
                continue
            if member.active:
                return True
            if not member.quarantine and proposal.is_waiting(
                leading_since, self._settings.heartbeat_s
            ):
                return True
        return False

    def _start_generation(self, proposal: Proposal, ready: list[ReportingNode], size: int) -> None:
        job = proposal.job
        node_ranks = assign_node_ranks([node.member for node in ready], size)
        for name, member in proposal.members.items():
            node_rank = node_ranks.get(name)
            if node_rank is not None or member.active:
                is_chosen = node_rank is not None
                proposal.set_member(replace(member, active=is_chosen, node_rank=node_rank))
        store_host = next(node for node in ready if node_ranks.get(node.name) == 0)
        proposal.update_job(
            generation=job.generation + 1,
            restarts=job.restarts + 1,
            live=True,
            node_count=size,
            store_address=f"{store_host.member.peer.host}:{store_host.report.store_port}",
            state=JobState.RECOVERING if job.has_started else JobState.STARTING,
            reason="starting the workers",
            command=None,
            resumed_from=None,
            restored_from=None,
        )
        self._recovery_timer.generation_started_at = proposal.now

    def _wait_for_nodes(self, proposal: Proposal, ready_count: int) -> None:
        if self._too_few_nodes_since is None:
            self._too_few_nodes_since = proposal.now
        present = proposal.present_members
        quarantined = [member.peer.label for member in present if member.quarantine]
        shortage = self._describe_shortage(proposal, ready_count, quarantined)
        timeout_s = self._policy.join_timeout_s
        if not proposal.is_waiting(self._too_few_nodes_since, timeout_s):
            proposal.fail_job(
                f"only {shortage} after {timeout_s:g} s: --rdzv-conf join_timeout=N waits longer"
            )
            return
        all_have_answered = ready_count + len(quarantined) == len(present)
        reason = f"has {shortage}"
        if all_have_answered and reason != proposal.job.reason:  # log each change once
            proposal.update_job(state=JobState.WAITING, reason=reason)
            proposal.log_event({"type": "waiting", "reason": reason, "seconds": timeout_s})

    def _describe_shortage(
        self, proposal: Proposal, ready_count: int, quarantined: list[str]
    ) -> str:
        checkpoint = proposal.job.external_checkpoint
        if checkpoint and checkpoint.world_size:
            text = (
                f"{ready_count * self._settings.nproc_per_node} workers, and the ZeRO shards of "
                f"{checkpoint.path} need {checkpoint.world_size}"
            )
        else:
            text = f"{ready_count} of the {self._settings.min_nodes} nodes that the job needs"
        if lost := [name for name, member in proposal.members.items() if member.lost_reason]:
            text += f" (lost: {', '.join(lost[-MAX_NAMES_SHOWN:])})"
        if quarantined:
            text += f" (quarantined: {', '.join(quarantined[:MAX_NAMES_SHOWN])})"
        return text

    def _is_batching_joins(
        self, proposal: Proposal, joiners: list[ReportingNode], size: int
    ) -> bool:
        """Returns True while the joiners preload, or while more nodes may be about to arrive."""
        arrivals = [node.tracked.added_at for node in joiners]
        last_call_s = self._policy.last_call_s
        if not proposal.is_waiting(min(arrivals), max(MAX_JOIN_BATCH_S, last_call_s)):
            return False
        if proposal.job.live and any(node.report.is_preloading for node in joiners):
            return True
        has_room = size < self._settings.max_nodes
        return has_room and proposal.is_waiting(max(arrivals), last_call_s)

    def _ready_nodes(self, proposal: Proposal) -> list[ReportingNode]:
        """Returns the nodes that could start a generation now."""
        return [node for node in proposal.reporting_nodes() if _is_ready(proposal, node)]


def assign_node_ranks(candidates: Sequence[ClusterMember], size: int) -> dict[str, int]:
    """Chooses `size` nodes, active ones first, and returns their node ranks by name.

    Where possible, a node gets the node rank that it requested, or else the one that it had.
    """
    by_priority = sorted(candidates, key=lambda m: (not m.active, m.node_rank is None, m.node_rank))
    chosen = by_priority[:size]
    preferences = [(member.peer.name, member.peer.requested_node_rank) for member in chosen]
    preferences += [(member.peer.name, member.node_rank) for member in chosen]
    node_ranks: dict[str, int] = {}
    free = dict.fromkeys(range(size))  # an ordered set
    for name, preferred in preferences:
        if name not in node_ranks and preferred is not None and preferred in free:
            node_ranks[name] = preferred
            del free[preferred]
    unassigned = [member.peer.name for member in chosen if member.peer.name not in node_ranks]
    return node_ranks | dict(zip(unassigned, free, strict=True))


def _is_ready(proposal: Proposal, node: ReportingNode) -> bool:
    member, report = node.member, node.report
    return (
        report.store_port is not None
        and report.generation == proposal.job.generation
        and not (report.leave_reason or member.drain_reason or member.quarantine)
        and not report.snapshot_report.is_checksumming
        and not (member.active and proposal.job.live)
        # A spare that has missed heartbeats may be about to be lost.
        and node.tracked.last_heartbeat_at > proposal.now - proposal.settings.node_timeout / 2
    )


def _without_rejoin_backoff(proposal: Proposal, nodes: list[ReportingNode]) -> list[ReportingNode]:
    """Leaves out each node that keeps getting lost, until it has stayed for a while."""
    return [node for node in nodes if not _is_in_rejoin_backoff(proposal, node)]


def _is_in_rejoin_backoff(proposal: Proposal, node: ReportingNode) -> bool:
    if node.member.active or node.member.loss_count < 2:
        return False
    doublings = min(node.member.loss_count - 2, 16)
    backoff_s = min(MAX_REJOIN_BACKOFF_S, FIRST_REJOIN_BACKOFF_S * 2**doublings)
    return proposal.is_waiting(node.tracked.added_at, backoff_s)
