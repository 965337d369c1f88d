"""As the leader: which of the job's steps are not on disk."""

from elasticd.agent.core import directory_history
from elasticd.agent.core.directory_history import RescuedCheckpoint
from elasticd.agent.core.draft import Draft
from elasticd.agent.core.ledger import Ledger


def last_completed_step(draft: Draft) -> int | None:
    """Returns None if the script reports no steps, or has not completed one in this generation."""
    steps = [
        contact.vitals.step
        for _, contact, report in draft.seated()
        if report.under_way and contact.vitals.step is not None
    ]
    return max(steps, default=None)


def last_saved_step(draft: Draft) -> int:
    """Returns the newest step in the checkpoint directory, whichever trainer wrote it."""
    reported = [report.saved_step or 0 for _, _, report in draft.seated()]
    return max(draft.job.durable_step or 0, *reported, 0)


def rescued_checkpoint(draft: Draft, ledger: Ledger) -> RescuedCheckpoint | None:
    """Returns the copy of the newest snapshot outside the checkpoint directory, if there is one."""
    newest = ledger.directive.newest
    if newest is None:
        return None
    rescued = directory_history.find(draft.job.lessons.directories, newest.directory).rescued
    return rescued if rescued and rescued.step >= newest.step else None


def unsaved_snapshot_step(draft: Draft, ledger: Ledger) -> int | None:
    """Returns the step of the newest snapshot, unless it is on a disk that the user has chosen."""
    rescued = rescued_checkpoint(draft, ledger)
    if ledger.unsaved is None or (rescued and not rescued.is_automatic):
        return None
    return ledger.unsaved.step
