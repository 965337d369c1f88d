"""As the leader: follows another trainer's checkpoints, so that all ranks resume from one."""

import math
from dataclasses import dataclass
from typing import Literal

from elasticd.agent.core import budget as budgets
from elasticd.agent.core.draft import Draft
from elasticd.agent.core.record import EXIT_FAILED, JobState, Resume, Verdict

# The last three are for the end of a run.
Purpose = Literal["watch", "launch", "preview", "finish", "succeeded", "failed", "stopped"]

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
        self._prepared: int | None = None  # the generation that the last launch survey was for
        self._given: Resume | None = None  # to the running generation

    def take_question(self) -> Purpose | None:
        question, self._question = self._question, None
        return question

    def hear(self, survey: Survey, now: float) -> None:
        if self._is_open:
            self._answer, self._answered_at, self._is_open = survey, now, False
            self._blind_since = (self._blind_since or now) if survey.error else None

    def watch(self, draft: Draft) -> None:
        """Follows a running generation's saves. A slow file system is asked less often."""
        if self._prepared == draft.job.generation:
            self._note_the_start(draft)
        if not (self._is_wanted and draft.job.live):
            return
        answer = self._answer if self._asked == _key(draft, "watch") else None
        if answer:
            self._learn(draft, answer)
        period_s = max(WATCH_S, 20 * (self._answered_at - self._asked_at))
        if refusal := (answer and answer.refusal) or self._find_ignored_checkpoint(draft):
            draft.end(Verdict(JobState.FAILED, EXIT_FAILED, refusal))
        elif not (self._is_open or draft.wait(self._answered_at, period_s)):
            self._ask(draft, "watch")

    def is_current(self, draft: Draft, purpose: Purpose) -> bool:
        """Returns True once the record has the result of a recent survey for this purpose and
        generation, and starts a survey if there is none."""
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
        elif purpose == "launch":
            self._prepared = draft.job.generation + 1
        return not refusal

    def _note_the_start(self, draft: Draft) -> None:
        given = draft.job.resume
        self._prepared, self._given = None, given
        draft.note("checkpoint_given", path=given and given.path, step=given and given.step)

    def _find_ignored_checkpoint(self, draft: Draft) -> str | None:
        """Returns why the job must end, if its workers report that they started from zero."""
        given = self._given
        if not (given and given.step and draft.job.resumed_from == 0):
            return None
        # The steps decide, since a script may have resumed without telling `Progress` so.
        steps = [contact.vitals.step or 0 for _, contact, _ in draft.seated()]
        if not 0 < max(steps, default=0) < given.step:
            return None
        return (
            f"the script was given {given.path}, of step {given.step}, but has started from step "
            "0: make it load the checkpoint that it is given"
        )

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


def purpose_at_the_end(verdict: Verdict) -> Purpose:
    if verdict.state is JobState.SUCCEEDED:
        return "succeeded"
    return "failed" if verdict.state is JobState.FAILED else "stopped"


def _key(draft: Draft, purpose: Purpose) -> tuple[Purpose, int, bool]:
    return purpose, draft.job.generation, draft.job.live
