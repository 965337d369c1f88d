"""Describes this node's worker group for the leader."""

from elasticd.agent.core.messages import NodeReport, WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import EXIT_FAILED, JobResult, JobState
from elasticd.agent.core.supervisor.worker_group import WorkerGroupStatus

_MAX_DETAIL_CHARS = 8_000


def with_group(
    report: NodeReport, group: WorkerGroupStatus, is_checking_health: bool, reports_steps: bool
) -> NodeReport:
    """Returns the report with the fields that follow from the group's status."""
    state, failure = group.state, group.failure
    if failure and is_checking_health:
        # Hold the failure back until the health check has had a chance to explain it.
        state = WorkerGroupState.RUNNING if failure.lost_peer else WorkerGroupState.FAILING
        failure = None
    return replace(
        report,
        worker_state=state,
        failure=failure and replace(failure, detail=failure.detail[-_MAX_DETAIL_CHARS:]),
        cold_reason=group.cold_reason,
        has_progressed=group.has_stepped or (group.has_communicated and not reports_steps),
        resumed_from=group.resumed_from,
        restored_from=group.restored_from,
        saved_step=group.saved_step,
        trainer=group.trainer,
        has_processes=not group.is_gone,
    )


def stuck_result(group: WorkerGroupStatus, node_name: str) -> JobResult:
    """Returns the result of a node that leaves because stuck processes still hold its GPUs."""
    ranks = ", ".join(str(worker.rank) for worker in group.workers if not worker.is_gone)
    reason = (
        f"processes of rank {ranks} survived SIGKILL for {group.kill_timeout_s:.0f} s: "
        f"look for a stuck driver or file system on {node_name}"
    )
    return JobResult(JobState.FAILED, EXIT_FAILED, reason)
