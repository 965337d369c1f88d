"""Tells which of the job's steps are not on disk yet."""

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import directory_history
from elasticd.agent.core.model.directory_history import RescuedCheckpoint
from elasticd.agent.core.model.job import ExternalCheckpoint, Job


def last_completed_step(proposal: Proposal) -> int | None:
    """Returns None if the script reports no steps, or has not completed one in this generation."""
    nodes = proposal.active_nodes()
    steps = [node.tracked.telemetry.step for node in nodes if node.report.has_progressed]
    return max((step for step in steps if step is not None), default=None)


def last_saved_step(proposal: Proposal) -> int:
    """Returns the newest step in the checkpoint directory, whichever trainer wrote it."""
    reported = [node.report.saved_step or 0 for node in proposal.active_nodes()]
    return max(proposal.job.durable_step or 0, *reported, 0)


def rescued_checkpoint(proposal: Proposal, planner: SnapshotPlanner) -> RescuedCheckpoint | None:
    """Returns the copy of the newest snapshot outside the checkpoint directory, if there is one."""
    newest = planner.snapshot_plan.newest_complete
    if newest is None:
        return None
    rescued = directory_history.find(proposal.job.history.directories, newest.directory).rescued
    return rescued if rescued and rescued.step >= newest.step else None


def unsaved_snapshot_step(proposal: Proposal, planner: SnapshotPlanner) -> int | None:
    """Returns the step of the newest snapshot, unless it is in a directory that the user chose."""
    rescued = rescued_checkpoint(proposal, planner)
    if planner.unsaved_snapshot is None or (rescued and not rescued.is_automatic):
        return None
    return planner.unsaved_snapshot.step


def is_in_series(job: Job, snapshot_directory: str) -> bool:
    """Returns False for the snapshots of a series that the job has left behind."""
    series = job.trainer_launch.snapshot_series
    return not series or f"/{series}/" in snapshot_directory


def set_saved_steps(
    proposal: Proposal, checkpoint: ExternalCheckpoint | None, snapshot_step: int | None
) -> None:
    """Records an external trainer's two kinds of state on disk. The newer is the durable step."""
    steps = [checkpoint.step if checkpoint else None, snapshot_step]
    proposal.update_job(
        external_checkpoint=checkpoint,
        saved_snapshot_step=snapshot_step,
        durable_step=max((step for step in steps if step is not None), default=None),
    )
