"""As the leader: follows another trainer's checkpoints, so that all ranks resume from one."""

import math
from dataclasses import dataclass
from typing import Literal

from elasticd.agent.core import budget as budgets
from elasticd.agent.core.draft import Draft
from elasticd.agent.core.record import EXIT_FAILED, JobState, Resume, Verdict

Purpose = Literal["watch", "launch", "finish", "succeeded", "preview"]

WATCH_S = 2.0
_FRESH_S = 5.0


@dataclass(frozen=True)
class Survey:
    newest: Resume | None = None
    remarks: tuple[str, ...] = ()
    refusal: str | None = None  # why the job must not start
    error: str | None = None  # why nothing is known


class Scout:
    """It has one question open at a time."""

    def __init__(self, is_wanted: bool, patience_s: float) -> None:
        self._patience_s = patience_s
        self._blind_since: float | None = None
        self._is_wanted = is_wanted
        self._question: Purpose | None = None
        self._asked: tuple[Purpose, int, bool] | None = None  # with the generation, and if live
        self._asked_at = self._answered_at = -math.inf
        self._answer: Survey | None = None
        self._is_open = False

    def take_question(self) -> Purpose | None:
        question, self._question = self._question, None
        return question

    def hear(self, survey: Survey, now: float) -> None:
        if self._is_open:
            self._answer, self._answered_at, self._is_open = survey, now, False
            self._blind_since = (self._blind_since or now) if survey.error else None

    def watch(self, draft: Draft) -> None:
        """A slow file system is asked less often."""
        period_s = max(WATCH_S, 20 * (self._answered_at - self._asked_at))
        if self._is_wanted and draft.job.live and not self._is_open:
            if self._answer and self._asked and self._asked[0] == "watch":
                self._learn(draft, self._answer)
            if not draft.wait(self._answered_at if self._asked else None, period_s):
                self._ask(draft, "watch")

    def is_current(self, draft: Draft, purpose: Purpose) -> bool:
        """Has the record what a look has shown that began after the first such call?"""
        if not self._is_wanted:
            return True
        answer, is_mine = self._answer, self._asked == _key(draft, purpose)
        if self._is_open:
            return False
        if answer and is_mine and answer.error and purpose == "launch":
            draft.update(state=JobState.WAITING, reason=answer.error)
            if not draft.wait(self._blind_since, self._patience_s):
                draft.end(Verdict(JobState.FAILED, EXIT_FAILED, answer.error))
            elif not draft.wait(self._answered_at, WATCH_S):
                self._ask(draft, purpose)
            return False
        if not (answer and is_mine and draft.now < self._answered_at + _FRESH_S):
            self._ask(draft, purpose)
            return False
        self._learn(draft, answer)
        refusal = answer.refusal
        if purpose == "launch" and draft.job.lessons.has_saved and not (answer.newest or refusal):
            refusal = "the trainer has saved, but not where elasticd looks: see --checkpoint-dir"
        if refusal:
            draft.end(Verdict(JobState.FAILED, EXIT_FAILED, refusal))
        return not refusal

    def _ask(self, draft: Draft, purpose: Purpose) -> None:
        self._question, self._asked, self._asked_at = purpose, _key(draft, purpose), draft.now
        self._answer, self._is_open = None, True

    def _learn(self, draft: Draft, survey: Survey) -> None:
        newest, job = survey.newest, draft.job
        for text in survey.remarks:
            draft.note("notice", text=text)
        self._answer = Survey(newest, (), survey.refusal, survey.error)
        if survey.error or survey.refusal or (newest is None and job.live):
            return
        if newest and newest != job.resume and job.started:
            draft.note("checkpoint", step=newest.step, directory=newest.path)
        # Where a checkpoint has no step, its time stands in as the measure of progress.
        mark = 0 if newest is None else int(newest.at) if newest.step is None else newest.step
        draft.update(resume=newest, budget=budgets.reach(job.budget, mark))
        draft.update(durable_step=newest and newest.step, saved_at=newest and newest.at)


def _key(draft: Draft, purpose: Purpose) -> tuple[Purpose, int, bool]:
    return purpose, draft.job.generation, draft.job.live
