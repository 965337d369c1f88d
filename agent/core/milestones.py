"""As the leader: writes into the record how far the job has got, and what it has saved."""

from dataclasses import replace

from elasticd.agent.core import budget as budgets
from elasticd.agent.core import directory_history
from elasticd.agent.core.directory_history import DirectoryHistory, RescuedCheckpoint
from elasticd.agent.core.draft import Draft
from elasticd.agent.core.judge import Timeline
from elasticd.agent.core.messages import Phase, Report
from elasticd.agent.core.record import JobState
from elasticd.agent.core.stock import Directive, RescueResult


def follow(draft: Draft, directive: Directive, timeline: Timeline, surveys: bool) -> None:
    """With `surveys`, another trainer's checkpoint counts only once it has been seen on disk."""
    reports = [report for _, _, report in draft.seated()]
    begun = sum(report.phase is not Phase.STARTING for report in reports)
    if draft.job.live and draft.job.state is not JobState.RUNNING and begun == draft.job.size:
        draft.announce()
    if surveys or any(report.can_resume for report in reports):
        draft.update(lessons=replace(draft.job.lessons, can_resume=True))
    _note_the_resume(draft, reports, directive)
    _note_their_save(draft, reports, surveys)
    _note_our_save(draft, directive)
    _note_rescue(draft, directive.rescue_result)
    _update_directory_history(draft, directive)
    job, under_way = draft.job, any(report.under_way for report in reports)
    if timeline.failed_at is not None and job.state is JobState.RUNNING and under_way:
        seconds = round(draft.now - timeline.failed_at, 4)
        draft.note("recovered", seconds=seconds, step=job.resumed_from, tier=job.restored_from)
        timeline.failed_at = None


def _note_the_resume(draft: Draft, reports: list[Report], directive: Directive) -> None:
    series = directive.series
    if series and series.generation == draft.job.generation and series.start is not None:
        draft.update(budget=budgets.enter_stage(draft.job.budget, series.directory, series.start))
        _reach(draft, series.start, series.directory)
    for report in reports:
        if report.resumed_from is not None and draft.job.resumed_from is None:
            if not draft.job.budget.directory:
                _reach(draft, report.resumed_from)
            draft.update(lessons=replace(draft.job.lessons, has_steps=True))
            draft.update(resumed_from=report.resumed_from, restored_from=report.restored_from)
            if report.restored_from:
                draft.note("restored", step=report.resumed_from, tier=report.restored_from)


def _note_their_save(draft: Draft, reports: list[Report], surveys: bool) -> None:
    saved = max((report.saved_step or 0 for report in reports), default=0)
    if saved:
        draft.update(lessons=replace(draft.job.lessons, has_saved=True))
    if saved > (draft.job.durable_step or 0) and not surveys:
        _commit(draft, saved, None)


def _note_our_save(draft: Draft, directive: Directive) -> None:
    series, setback = directive.series, directive.setback
    saved = None if setback and setback.is_missing else directive.durable_step
    if series and series.start is not None and series.staging and saved != draft.job.durable_step:
        draft.update(durable_step=saved)
        if saved and saved != series.disk_step:
            _commit(draft, saved, series.directory)
    if (setback and setback.reason) != draft.job.save_problem:
        draft.update(save_problem=setback and setback.reason)
        if setback:
            draft.note("checkpoint_failed", step=setback.key.step, reason=setback.reason)


def _note_rescue(draft: Draft, result: RescueResult | None) -> None:
    if result is None or result.request.staging == draft.job.last_rescue:
        return
    request, key = result.request, result.key
    draft.update(last_rescue=request.staging)
    if key is None:
        draft.note("rescue_failed", directory=request.directory, reason=result.error)
        return
    draft.note("rescued", step=key.step, directory=request.directory)
    history = directory_history.find(draft.job.lessons.directories, key.directory)
    rescued = RescuedCheckpoint(request.directory, key.step, request.is_automatic)
    _store_history(draft, directory_history.after_rescue(history, rescued))


def _update_directory_history(draft: Draft, directive: Directive) -> None:
    series = directive.series
    if series is None or not series.directory or series.start is None:
        return
    history = directory_history.find(draft.job.lessons.directories, series.directory)
    restore = (series.generation, series.start, series.disk_step)
    history = directory_history.after_restore(history, *restore)
    if directive.durable_step:
        history = directory_history.after_save(history, directive.durable_step)
    _store_history(draft, history)


def _store_history(draft: Draft, history: DirectoryHistory) -> None:
    histories = directory_history.store(draft.job.lessons.directories, history)
    draft.update(lessons=replace(draft.job.lessons, directories=histories))


def _commit(draft: Draft, step: int, directory: str | None) -> None:
    _reach(draft, step, directory or "")
    draft.update(durable_step=step, saved_at=round(draft.now, 3))
    draft.note("checkpoint", step=step, directory=directory)


def _reach(draft: Draft, step: int, directory: str = "") -> None:
    draft.update(budget=budgets.reach(draft.job.budget, step, directory))
