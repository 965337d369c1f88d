"""As the leader: writes into the record how far the job has got, and what it has saved."""

from dataclasses import replace

from elasticd.agent.core import budget as budgets
from elasticd.agent.core.draft import Draft
from elasticd.agent.core.judge import Timeline
from elasticd.agent.core.messages import Phase, Report
from elasticd.agent.core.record import JobState
from elasticd.agent.core.stock import Directive


def follow(draft: Draft, directive: Directive, timeline: Timeline, surveys: bool) -> None:
    """With `surveys`, another trainer's checkpoint counts only once it has been seen on disk."""
    reports = [report for _, _, report in draft.seated()]
    begun = sum(report.phase is not Phase.STARTING for report in reports)
    if draft.job.live and draft.job.state is not JobState.RUNNING and begun == draft.job.size:
        draft.announce()
    _note_the_resume(draft, reports)
    _note_their_save(draft, reports, surveys)
    _note_our_save(draft, directive)
    job, under_way = draft.job, any(report.under_way for report in reports)
    if timeline.failed_at is not None and job.state is JobState.RUNNING and under_way:
        seconds = round(draft.now - timeline.failed_at, 4)
        draft.note("recovered", seconds=seconds, step=job.resumed_from, tier=job.restored_from)
        timeline.failed_at = None


def _note_the_resume(draft: Draft, reports: list[Report]) -> None:
    for report in reports:
        if report.resumed_from is not None and draft.job.resumed_from is None:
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
    series, saved, setback = directive.series, directive.durable_step, directive.setback
    if series and series.start is not None and series.staging and saved != draft.job.durable_step:
        draft.update(durable_step=saved)
        if saved and saved != series.disk_step:
            _commit(draft, saved, series.directory)
    if (setback and setback.reason) != draft.job.save_problem:
        draft.update(save_problem=setback and setback.reason)
        if setback:
            draft.note("checkpoint_failed", step=setback.key.step, reason=setback.reason)


def _commit(draft: Draft, step: int, directory: str | None) -> None:
    _reach(draft, step)
    draft.update(durable_step=step, saved_at=round(draft.now, 3))
    draft.note("checkpoint", step=step, directory=directory)


def _reach(draft: Draft, step: int) -> None:
    draft.update(budget=budgets.reach(draft.job.budget, step))
