"""Follows an external trainer's checkpoints, so that all ranks resume from the same one."""

import math
import re

from elasticd.agent.core.actions import ScanCheckpoints
from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller import unsaved_work
from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.journal_events import CheckpointGivenEntry
from elasticd.agent.core.model import replace, restart_budget
from elasticd.agent.core.model.external_checkpoints import (
    ScanContext,
    ScanPurpose,
    ScanResult,
    TrainerReport,
)
from elasticd.agent.core.model.job import ExternalCheckpoint, Job, JobState, StopReason
from elasticd.agent.core.model.policy import AgentPolicy

MIN_SCAN_INTERVAL_S = 2.0
# The pause between two scans is at least this many times the duration of a scan.
_SCAN_PAUSE_FACTOR = 20
_MAX_SCAN_AGE_S = 5.0
_UNKNOWN_DIRECTORY = "elasticd cannot tell where the trainer saves: name it with --checkpoint-dir"
_FLAGS_REJECTED = "the script has rejected the resume flag, so the callback resumes without it"
# As the examples of transformers 4 word it, for an output directory that has no checkpoint.
_NOT_EMPTY_ERROR = re.compile(
    "(out|save|checkpoint)[a-z]*.?(dir|folder).*((is not|must be|should be) empty|non-empty)",
    re.IGNORECASE,
)
_DIRECTORY_REJECTED = (
    "the script needs an empty directory until its first checkpoint, so it starts from step 0"
)

# What a scan was for: its purpose, the generation, and whether that was live.
_ScanKey = tuple[ScanPurpose, int, bool]


class ExternalResume:
    """Requests scans of the checkpoint directory, one at a time, and applies their results."""

    def __init__(self, policy: AgentPolicy, snapshot_planner: SnapshotPlanner) -> None:
        self._policy = policy
        self._is_enabled = policy.scans_checkpoints
        self._snapshot_planner = snapshot_planner
        self._context = ScanContext()  # of the last request
        self._failing_since: float | None = None
        self._pending_request: ScanCheckpoints | None = None
        self._requested_key: _ScanKey | None = None
        self._requested_at = -math.inf
        self._scanned_at = -math.inf
        self._scan_result: ScanResult | None = None
        self._is_scanning = False
        self._scanned_generation: int | None = None  # the one that the last launch scan was for
        self._resume_checkpoint: ExternalCheckpoint | None = None  # given to the current generation

    def take_scan_request(self) -> ScanCheckpoints | None:
        request = self._pending_request
        self._pending_request = None
        return request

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
        if self._is_enabled and proposal.job.paused and not proposal.job.live:
            self._scan_once_paused(proposal)
        if not (self._is_enabled and proposal.job.live):
            return
        refusal = None
        if result := self._result_for(proposal, "watch"):
            self._apply_scan_result(proposal, result)
            refusal = result.refusal_reason
        refusal = refusal or self._find_ignored_checkpoint(proposal)
        refusal = refusal or self._find_unknown_directory(proposal)
        scan_s = self._scanned_at - self._requested_at
        interval_s = max(MIN_SCAN_INTERVAL_S, _SCAN_PAUSE_FACTOR * scan_s)
        # Check the trainer's directory as soon as training begins, before the first save.
        old, new = self._context, self._scan_context(proposal)
        has_news = old.trainer != new.trainer or old.start_step != new.start_step
        if new.trainer.is_attached and has_news:
            interval_s = 0
        if refusal:
            proposal.fail_job(refusal)
        elif not (self._is_scanning or proposal.is_waiting(self._scanned_at, interval_s)):
            self._request_scan(proposal, "watch")

    def retry_if_rejected(self, proposal: Proposal) -> None:
        """Restarts a script that has failed over what elasticd has added, without charging it."""
        job, launch = proposal.job, proposal.job.trainer_launch
        if not (job.live and launch.snapshot_series):
            return
        failures = [node.report.failure for node in proposal.active_nodes() if node.report.failure]
        was_given_flags = self._resume_checkpoint is not None and not launch.omits_flags
        is_usage_error = any(failure.is_usage_error for failure in failures)
        is_not_empty = any(_NOT_EMPTY_ERROR.search(failure.summary) for failure in failures)
        if was_given_flags and launch.may_omit_flags and is_usage_error:
            launch, reason = replace(launch, omits_flags=True), _FLAGS_REJECTED
        elif launch.has_only_snapshots and is_not_empty and job.resumed_from is None:
            launch, reason = replace(launch, needs_empty_directory=True), _DIRECTORY_REJECTED
        else:
            return
        proposal.update_job(trainer_launch=launch)
        proposal.log_event({"type": "notice", "text": reason})
        proposal.halt_generation(reason, StopReason.FAULT)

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
        if purpose == "launch" and not refusal:
            proposal.update_job(trainer_launch=result.launch)
            refusal = self._find_unseen_work(proposal, result)
        if refusal:
            proposal.fail_job(refusal)
        elif purpose == "launch":
            self._scanned_generation = proposal.job.generation + 1
        return not refusal

    def _scan_once_paused(self, proposal: Proposal) -> None:
        """Finds the checkpoint that the trainer has saved for the pause."""
        if result := self._result_for(proposal, "watch"):
            self._apply_scan_result(proposal, result)
        elif proposal.job.has_started and not self._is_scanning:
            self._request_scan(proposal, "watch")

    def _result_for(self, proposal: Proposal, purpose: ScanPurpose) -> ScanResult | None:
        return self._scan_result if self._requested_key == _scan_key(proposal, purpose) else None

    def _retry_launch_scan(self, proposal: Proposal, error: str) -> None:
        proposal.update_job(state=JobState.WAITING, reason=error)
        if not proposal.is_waiting(self._failing_since, self._policy.join_timeout_s):
            proposal.fail_job(error)
        elif not proposal.is_waiting(self._scanned_at, MIN_SCAN_INTERVAL_S):
            self._request_scan(proposal, "launch")

    def _find_unseen_work(self, proposal: Proposal, result: ScanResult) -> str | None:
        """Returns why a restart from step 0 may overwrite checkpoints that no scan has found."""
        job, profile = proposal.job, self._policy.profile
        if result.newest or result.snapshot_step or self._snapshot_in_memory(job):
            return None
        if job.history.has_saved:
            return "the trainer has saved, but not where elasticd looks: see --checkpoint-dir"
        is_unknown = profile and profile.guesses_directory and not job.history.has_callback
        return _UNKNOWN_DIRECTORY if is_unknown and job.history.has_progressed else None

    def _find_unknown_directory(self, proposal: Proposal) -> str | None:
        """Returns why the job must end, if nothing can tell where its trainer saves."""
        profile, trainer = self._policy.profile, _trainer_report(proposal)
        has_no_callback = trainer.no_snapshots_reason and not trainer.is_attached
        if profile and profile.guesses_directory and has_no_callback:
            return f"{_UNKNOWN_DIRECTORY} ({trainer.no_snapshots_reason})"
        return None

    def _snapshot_in_memory(self, job: Job) -> int | None:
        """Returns the step of the newest snapshot that the trainer's callback can restore."""
        newest = self._snapshot_planner.snapshot_plan.newest_complete
        if newest is None or not job.trainer_launch.snapshot_series:
            return None
        return newest.step if unsaved_work.is_in_series(job, newest.directory) else None

    def _log_resume_checkpoint(self, proposal: Proposal) -> None:
        job = proposal.job
        given = self._resume_checkpoint = job.external_checkpoint
        self._scanned_generation = None
        entry: CheckpointGivenEntry = {
            "type": "checkpoint_given",
            "path": given.path if given else None,
            "step": given.step if given else None,
        }
        snapshot_step = max(self._snapshot_in_memory(job) or 0, job.saved_snapshot_step or 0)
        if snapshot_step and snapshot_step >= (entry["step"] or 0):
            entry["snapshot_step"] = snapshot_step
        proposal.log_event(entry)

    def _find_ignored_checkpoint(self, proposal: Proposal) -> str | None:
        """Returns why the job must end, if its workers were given a checkpoint but began at 0."""
        given = self._resume_checkpoint
        if not (given and given.step and proposal.job.resumed_from == 0):
            return None
        trainer = _trainer_report(proposal)
        if trainer.is_attached and proposal.job.trainer_launch.trusts_callback:
            return None
        root = trainer.versions_root or trainer.directory
        if root and not given.path.startswith(root.rstrip("/") + "/"):
            return None  # the checkpoint belongs to a later training call of the script
        # The steps decide, since a script may have resumed without telling `Progress` so.
        steps = [node.tracked.telemetry.step or 0 for node in proposal.active_nodes()]
        if not 0 < max(steps, default=0) < given.step:
            return None
        return (
            f"the script was given {given.path}, of step {given.step}, but has started from step "
            "0: make it load the checkpoint that it is given"
        )

    def _scan_context(self, proposal: Proposal) -> ScanContext:
        job = proposal.job
        return ScanContext(
            trainer=replace(_trainer_report(proposal), no_snapshots_reason=""),
            start_step=job.resumed_from,
            is_live=job.live,
            omits_flags=job.trainer_launch.omits_flags,
            needs_empty_directory=job.trainer_launch.needs_empty_directory,
            has_checkpoint=job.external_checkpoint is not None,
            has_snapshot_in_memory=self._snapshot_in_memory(job) is not None,
        )

    def _request_scan(self, proposal: Proposal, purpose: ScanPurpose) -> None:
        self._context = self._scan_context(proposal)
        self._pending_request = ScanCheckpoints(purpose, self._context)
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
        is_new = newest != job.external_checkpoint
        if newest and is_new and job.has_started:
            proposal.log_event(
                {"type": "checkpoint", "step": newest.step, "directory": newest.path}
            )
        # Except at a launch, the snapshot plan is more recent than a scan.
        is_launch = self._requested_key == _scan_key(proposal, "launch")
        snapshot_step = result.snapshot_step if is_launch else job.saved_snapshot_step
        unsaved_work.set_saved_steps(proposal, newest, snapshot_step)
        budget = restart_budget.advance_safe_step(job.budget, proposal.job.durable_step or 0)
        if newest and newest.step is None and is_new and job.has_started:
            budget = restart_budget.note_progress(budget)
        proposal.update_job(budget=budget)
        if is_new:
            proposal.update_job(saved_at=newest.at if newest else None)


def _scan_key(proposal: Proposal, purpose: ScanPurpose) -> _ScanKey:
    return purpose, proposal.job.generation, proposal.job.live


def _trainer_report(proposal: Proposal) -> TrainerReport:
    """Returns the report of the first node that has one. Other ranks may not know the directory."""
    nodes = sorted(proposal.active_nodes(), key=lambda node: node.member.node_rank or 0)
    reports = (node.report.trainer for node in nodes)
    return next((report for report in reports if report != TrainerReport()), TrainerReport())
