"""As the leader: which of the job's steps are not on disk."""

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import directory_history
from elasticd.agent.core.model.directory_history import RescuedCheckpoint


def last_completed_step(draft: Proposal) -> int | None:
    """Returns None if the script reports no steps, or has not completed one in this generation."""
    steps = [
        contact.telemetry.step
        for _, contact, report in draft.active_nodes()
        if report.has_progressed and contact.telemetry.step is not None
    ]
    return max(steps, default=None)


def last_saved_step(draft: Proposal) -> int:
    """Returns the newest step in the checkpoint directory, whichever trainer wrote it."""
    reported = [report.saved_step or 0 for _, _, report in draft.active_nodes()]
    return max(draft.job.durable_step or 0, *reported, 0)


def rescued_checkpoint(draft: Proposal, ledger: SnapshotPlanner) -> RescuedCheckpoint | None:
    """Returns the copy of the newest snapshot outside the checkpoint directory, if there is one."""
    newest = ledger.snapshot_plan.newest_complete
    if newest is None:
        return None
    rescued = directory_history.find(draft.job.history.directories, newest.directory).rescued
    return rescued if rescued and rescued.step >= newest.step else None


def unsaved_snapshot_step(draft: Proposal, ledger: SnapshotPlanner) -> int | None:
    """Returns the step of the newest snapshot, unless it is on a disk that the user has chosen."""
    rescued = rescued_checkpoint(draft, ledger)
    if ledger.unsaved_snapshot is None or (rescued and not rescued.is_automatic):
        return None
    return ledger.unsaved_snapshot.step
