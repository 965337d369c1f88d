"""Follows an external trainer's checkpoints, so that all ranks resume from the same one."""

import math

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import replace, restart_budget
from elasticd.agent.core.model.external_checkpoints import ScanPurpose, ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint, JobState

MIN_SCAN_INTERVAL_S = 2.0
# The pause between two scans is at least this many times the duration of a scan.
_SCAN_PAUSE_FACTOR = 20
_MAX_SCAN_AGE_S = 5.0

# What a scan was for: its purpose, the generation, and whether that was live.
_ScanKey = tuple[ScanPurpose, int, bool]


class ExternalResume:
    """Requests scans of the checkpoint directory, one at a time, and applies their results."""

    def __init__(self, is_enabled: bool, error_timeout_s: float) -> None:
        self._is_enabled = is_enabled
        self._error_timeout_s = error_timeout_s  # how long a launch waits while scans fail
        self._failing_since: float | None = None
        self._pending_request: ScanPurpose | None = None
        self._requested_key: _ScanKey | None = None
        self._requested_at = -math.inf
        self._scanned_at = -math.inf
        self._scan_result: ScanResult | None = None
        self._is_scanning = False
        self._scanned_generation: int | None = None  # the one that the last launch scan was for
        self._resume_checkpoint: ExternalCheckpoint | None = None  # given to the current generation

    def take_scan_request(self) -> ScanPurpose | None:
        purpose = self._pending_request
        self._pending_request = None
        return purpose

    def on_scan_result(self, result: ScanResult, now: float) -> None:
        if self._is_scanning:
            self._is_scanning = False
            self._scan_result = result
            self._scanned_at = now
            self._failing_since = (self._failing_since or now) if result.error else None

    def poll_checkpoints(self, proposal: Proposal) -> None:
        """Follows the saves of a running generation. A slow file system is scanned less often."""
        if self._scanned_generation == proposal.job.generation:
            self._log_resume_checkpoint(proposal)
        if not (self._is_enabled and proposal.job.live):
            return
        refusal = None
        if result := self._result_for(proposal, "watch"):
            self._apply_scan_result(proposal, result)
            refusal = result.refusal_reason
        refusal = refusal or self._find_ignored_checkpoint(proposal)
        scan_s = self._scanned_at - self._requested_at
        interval_s = max(MIN_SCAN_INTERVAL_S, _SCAN_PAUSE_FACTOR * scan_s)
        if refusal:
            proposal.fail_job(refusal)
        elif not (self._is_scanning or proposal.is_waiting(self._scanned_at, interval_s)):
            self._request_scan(proposal, "watch")

    def ensure_recent_scan(self, proposal: Proposal, purpose: ScanPurpose) -> bool:
        """Returns True once the proposal holds the result of a recent scan for this purpose.

        Starts a scan if there is none, and ends the job if the result forbids going on.
        """
        if not self._is_enabled:
            return True
        if self._is_scanning:
            return False
        result = self._result_for(proposal, purpose)
        if result and result.error and purpose == "launch":
            self._retry_launch_scan(proposal, result.error)
            return False
        if result is None or proposal.now >= self._scanned_at + _MAX_SCAN_AGE_S:
            self._request_scan(proposal, purpose)
            return False
        self._apply_scan_result(proposal, result)
        refusal = result.refusal_reason
        has_saved_elsewhere = proposal.job.history.has_saved and not result.newest
        if purpose == "launch" and has_saved_elsewhere and not refusal:
            refusal = "the trainer has saved, but not where elasticd looks: see --checkpoint-dir"
        if refusal:
            proposal.fail_job(refusal)
        elif purpose == "launch":
            self._scanned_generation = proposal.job.generation + 1
        return not refusal

    def _result_for(self, proposal: Proposal, purpose: ScanPurpose) -> ScanResult | None:
        return self._scan_result if self._requested_key == _scan_key(proposal, purpose) else None

    def _retry_launch_scan(self, proposal: Proposal, error: str) -> None:
        proposal.update_job(state=JobState.WAITING, reason=error)
        if not proposal.is_waiting(self._failing_since, self._error_timeout_s):
            proposal.fail_job(error)
        elif not proposal.is_waiting(self._scanned_at, MIN_SCAN_INTERVAL_S):
            self._request_scan(proposal, "launch")

    def _log_resume_checkpoint(self, proposal: Proposal) -> None:
        given = self._resume_checkpoint = proposal.job.external_checkpoint
        self._scanned_generation = None
        path = given.path if given else None
        step = given.step if given else None
        proposal.log_event({"type": "checkpoint_given", "path": path, "step": step})

    def _find_ignored_checkpoint(self, proposal: Proposal) -> str | None:
        """Returns why the job must end, if its workers were given a checkpoint but began at 0."""
        given = self._resume_checkpoint
        if not (given and given.step and proposal.job.resumed_from == 0):
            return None
        # The steps decide, since a script may have resumed without telling `Progress` so.
        steps = [node.tracked.telemetry.step or 0 for node in proposal.active_nodes()]
        if not 0 < max(steps, default=0) < given.step:
            return None
        return (
            f"the script was given {given.path}, of step {given.step}, but has started from step "
            "0: make it load the checkpoint that it is given"
        )

    def _request_scan(self, proposal: Proposal, purpose: ScanPurpose) -> None:
        self._pending_request = purpose
        self._requested_key = _scan_key(proposal, purpose)
        self._requested_at = proposal.now
        self._scan_result = None
        self._is_scanning = True

    def _apply_scan_result(self, proposal: Proposal, result: ScanResult) -> None:
        newest, job = result.newest, proposal.job
        for text in result.notices:
            proposal.log_event({"type": "notice", "text": text})
        self._scan_result = replace(result, notices=())  # log each notice once
        if result.error or result.refusal_reason or (newest is None and job.live):
            return
        if newest and newest != job.external_checkpoint and job.has_started:
            proposal.log_event(
                {"type": "checkpoint", "step": newest.step, "directory": newest.path}
            )
        proposal.update_job(
            external_checkpoint=newest,
            budget=restart_budget.advance_safe_step(job.budget, _progress_mark(newest)),
            durable_step=newest.step if newest else None,
            saved_at=newest.at if newest else None,
        )


def _scan_key(proposal: Proposal, purpose: ScanPurpose) -> _ScanKey:
    return purpose, proposal.job.generation, proposal.job.live


def _progress_mark(checkpoint: ExternalCheckpoint | None) -> int:
    """Returns a number that rises with each checkpoint: its step, or its time if it has no step."""
    if checkpoint is None:
        return 0
    return int(checkpoint.at) if checkpoint.step is None else checkpoint.step
