"""As the leader: writes into the record how far the job has got, and what it has saved."""

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.messages import NodeReport, WorkerGroupState
from elasticd.agent.core.model import directory_history, replace
from elasticd.agent.core.model import restart_budget as budgets
from elasticd.agent.core.model.directory_history import DirectoryHistory, RescuedCheckpoint
from elasticd.agent.core.model.job import JobState
from elasticd.agent.core.model.snapshots import RescueResult, SnapshotPlan


def update_progress(
    draft: Proposal, directive: SnapshotPlan, timeline: RecoveryTimer, surveys: bool
) -> None:
    """With `surveys`, another trainer's checkpoint counts only once it has been seen on disk."""
    reports = [report for _, _, report in draft.active_nodes()]
    begun = sum(report.worker_state is not WorkerGroupState.STARTING for report in reports)
    if draft.job.live and draft.job.state is not JobState.RUNNING and begun == draft.job.node_count:
        draft.mark_running()
    if surveys or any(report.can_resume for report in reports):
        draft.update_job(history=replace(draft.job.history, can_resume=True))
    _track_resume(draft, reports, directive)
    _track_external_save(draft, reports, surveys)
    _track_checkpointer_save(draft, directive)
    _track_rescue(draft, directive.rescue_result)
    _update_directory_history(draft, directive)
    job, under_way = draft.job, any(report.has_progressed for report in reports)
    if timeline.failed_at is not None and job.state is JobState.RUNNING and under_way:
        seconds = round(draft.now - timeline.failed_at, 4)
        draft.log_event("recovered", seconds=seconds, step=job.resumed_from, tier=job.restored_from)
        timeline.failed_at = None


def _track_resume(draft: Proposal, reports: list[NodeReport], directive: SnapshotPlan) -> None:
    series = directive.checkpointer
    if series and series.generation == draft.job.generation and series.start_step is not None:
        draft.update_job(
            budget=budgets.enter_stage(draft.job.budget, series.directory, series.start_step)
        )
        _advance_safe_step(draft, series.start_step, series.directory)
    for report in reports:
        if report.resumed_from is not None and draft.job.resumed_from is None:
            if not draft.job.budget.directory:
                _advance_safe_step(draft, report.resumed_from)
            draft.update_job(history=replace(draft.job.history, has_steps=True))
            draft.update_job(resumed_from=report.resumed_from, restored_from=report.restored_from)
            if report.restored_from:
                draft.log_event("restored", step=report.resumed_from, tier=report.restored_from)


def _track_external_save(draft: Proposal, reports: list[NodeReport], surveys: bool) -> None:
    saved = max((report.saved_step or 0 for report in reports), default=0)
    if saved:
        draft.update_job(history=replace(draft.job.history, has_saved=True))
    if saved > (draft.job.durable_step or 0) and not surveys:
        _log_checkpoint(draft, saved, None)


def _track_checkpointer_save(draft: Proposal, directive: SnapshotPlan) -> None:
    series, setback = directive.checkpointer, directive.save_failure
    saved = None if setback and setback.is_directory_missing else directive.durable_step
    if (
        series
        and series.start_step is not None
        and series.staging_dir
        and saved != draft.job.durable_step
    ):
        draft.update_job(durable_step=saved)
        if saved and saved != series.disk_step:
            _log_checkpoint(draft, saved, series.directory)
    if (setback and setback.reason) != draft.job.save_problem:
        draft.update_job(save_problem=setback and setback.reason)
        if setback:
            draft.log_event("checkpoint_failed", step=setback.key.step, reason=setback.reason)


def _track_rescue(draft: Proposal, result: RescueResult | None) -> None:
    if result is None or result.request.staging_dir == draft.job.last_rescue:
        return
    request, key = result.request, result.key
    draft.update_job(last_rescue=request.staging_dir)
    if key is None:
        draft.log_event("rescue_failed", directory=request.directory, reason=result.error)
        return
    draft.log_event("rescued", step=key.step, directory=request.directory)
    history = directory_history.find(draft.job.history.directories, key.directory)
    rescued = RescuedCheckpoint(request.directory, key.step, request.is_automatic)
    _upsert_history(draft, directory_history.after_rescue(history, rescued))


def _update_directory_history(draft: Proposal, directive: SnapshotPlan) -> None:
    series = directive.checkpointer
    if series is None or not series.directory or series.start_step is None:
        return
    history = directory_history.find(draft.job.history.directories, series.directory)
    restore = (series.generation, series.start_step, series.disk_step)
    history = directory_history.after_restore(history, *restore)
    if directive.durable_step:
        history = directory_history.after_save(history, directive.durable_step)
    _upsert_history(draft, history)


def _upsert_history(draft: Proposal, history: DirectoryHistory) -> None:
    histories = directory_history.upsert(draft.job.history.directories, history)
    draft.update_job(history=replace(draft.job.history, directories=histories))


def _log_checkpoint(draft: Proposal, step: int, directory: str | None) -> None:
    _advance_safe_step(draft, step, directory or "")
    draft.update_job(durable_step=step, saved_at=round(draft.now, 3))
    draft.log_event("checkpoint", step=step, directory=directory)


def _advance_safe_step(draft: Proposal, step: int, directory: str = "") -> None:
    draft.update_job(budget=budgets.advance_safe_step(draft.job.budget, step, directory))
