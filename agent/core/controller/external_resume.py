"""As the leader: follows another trainer's checkpoints, so that all ranks resume from one."""

import math

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import restart_budget as budgets
from elasticd.agent.core.model.external_checkpoints import (
    ScanPurpose,
    ScanResult,
)
from elasticd.agent.core.model.job import EXIT_FAILED, ExternalCheckpoint, JobResult, JobState

MIN_SCAN_INTERVAL_S = 2.0
_MAX_SCAN_AGE_S = 5.0


class ExternalResume:
    """It has one question open at a time."""

    def __init__(self, is_wanted: bool, patience_s: float) -> None:
        self._error_timeout_s = patience_s
        self._failing_since: float | None = None
        self._is_enabled = is_wanted
        self._pending_request: ScanPurpose | None = None
        self._requested_key: tuple[ScanPurpose, int, bool] | None = (
            None  # with the generation, and if live
        )
        self._requested_at = self._scanned_at = -math.inf
        self._scan_result: ScanResult | None = None
        self._is_scanning = False
        self._scanned_generation: int | None = (
            None  # the generation that the last launch survey was for
        )
        self._resume_checkpoint: ExternalCheckpoint | None = None  # to the running generation

    def take_scan_request(self) -> ScanPurpose | None:
        question, self._pending_request = self._pending_request, None
        return question

    def on_scan_result(self, survey: ScanResult, now: float) -> None:
        if self._is_scanning:
            self._scan_result, self._scanned_at, self._is_scanning = survey, now, False
            self._failing_since = (self._failing_since or now) if survey.error else None

    def poll_checkpoints(self, draft: Proposal) -> None:
        """Follows a running generation's saves. A slow file system is asked less often."""
        if self._scanned_generation == draft.job.generation:
            self._log_resume_checkpoint(draft)
        if not (self._is_enabled and draft.job.live):
            return
        answer = self._scan_result if self._requested_key == _scan_key(draft, "watch") else None
        if answer:
            self._apply_scan_result(draft, answer)
        period_s = max(MIN_SCAN_INTERVAL_S, 20 * (self._scanned_at - self._requested_at))
        if refusal := (answer and answer.refusal_reason) or self._find_ignored_checkpoint(draft):
            draft.end_job(JobResult(JobState.FAILED, EXIT_FAILED, refusal))
        elif not (self._is_scanning or draft.wait_for(self._scanned_at, period_s)):
            self._request_scan(draft, "watch")

    def ensure_recent_scan(self, draft: Proposal, purpose: ScanPurpose) -> bool:
        """Returns True once the record has the result of a recent survey for this purpose and
        generation, and starts a survey if there is none."""
        if not self._is_enabled:
            return True
        answer, is_mine = self._scan_result, self._requested_key == _scan_key(draft, purpose)
        if self._is_scanning:
            return False
        if answer and is_mine and answer.error and purpose == "launch":
            draft.update_job(state=JobState.WAITING, reason=answer.error)
            if not draft.wait_for(self._failing_since, self._error_timeout_s):
                draft.end_job(JobResult(JobState.FAILED, EXIT_FAILED, answer.error))
            elif not draft.wait_for(self._scanned_at, MIN_SCAN_INTERVAL_S):
                self._request_scan(draft, purpose)
            return False
        if not (answer and is_mine and draft.now < self._scanned_at + _MAX_SCAN_AGE_S):
            self._request_scan(draft, purpose)
            return False
        self._apply_scan_result(draft, answer)
        refusal = answer.refusal_reason
        if purpose == "launch" and draft.job.history.has_saved and not (answer.newest or refusal):
            refusal = "the trainer has saved, but not where elasticd looks: see --checkpoint-dir"
        if refusal:
            draft.end_job(JobResult(JobState.FAILED, EXIT_FAILED, refusal))
        elif purpose == "launch":
            self._scanned_generation = draft.job.generation + 1
        return not refusal

    def _log_resume_checkpoint(self, draft: Proposal) -> None:
        given = draft.job.external_checkpoint
        self._scanned_generation, self._resume_checkpoint = None, given
        draft.log_event("checkpoint_given", path=given and given.path, step=given and given.step)

    def _find_ignored_checkpoint(self, draft: Proposal) -> str | None:
        """Returns why the job must end, if its workers report that they started from zero."""
        given = self._resume_checkpoint
        if not (given and given.step and draft.job.resumed_from == 0):
            return None
        # The steps decide, since a script may have resumed without telling `Progress` so.
        steps = [contact.telemetry.step or 0 for _, contact, _ in draft.active_nodes()]
        if not 0 < max(steps, default=0) < given.step:
            return None
        return (
            f"the script was given {given.path}, of step {given.step}, but has started from step "
            "0: make it load the checkpoint that it is given"
        )

    def _request_scan(self, draft: Proposal, purpose: ScanPurpose) -> None:
        self._pending_request, self._requested_key, self._requested_at = (
            purpose,
            _scan_key(draft, purpose),
            draft.now,
        )
        self._scan_result, self._is_scanning = None, True

    def _apply_scan_result(self, draft: Proposal, survey: ScanResult) -> None:
        newest, job = survey.newest, draft.job
        for text in survey.notices:
            draft.log_event("notice", text=text)
        self._scan_result = ScanResult(newest, (), survey.refusal_reason, survey.error)
        if survey.error or survey.refusal_reason or (newest is None and job.live):
            return
        if newest and newest != job.external_checkpoint and job.has_started:
            draft.log_event("checkpoint", step=newest.step, directory=newest.path)
        # Where a checkpoint has no step, its time stands in as the measure of progress.
        mark = 0 if newest is None else int(newest.at) if newest.step is None else newest.step
        draft.update_job(
            external_checkpoint=newest, budget=budgets.advance_safe_step(job.budget, mark)
        )
        draft.update_job(durable_step=newest and newest.step, saved_at=newest and newest.at)


def _scan_key(draft: Proposal, purpose: ScanPurpose) -> tuple[ScanPurpose, int, bool]:
    return purpose, draft.job.generation, draft.job.live
