"""Chooses the checkpoint that a trainer resumes from, or finds why the job must not start."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.external_checkpoints import ScanContext, ScanPurpose, ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint, TrainerLaunch
from elasticd.agent.external_checkpoints import accelerate_folders, refusals, run_marker, validation
from elasticd.agent.external_checkpoints.directory import DirectoryEntry, ExternalDirectory
from elasticd.agent.external_checkpoints.run_marker import RunMarker, RunMarkerFiles
from elasticd.agent.external_checkpoints.runs import RunDecision, RunRules, is_set_back
from elasticd.agent.external_checkpoints.saved_snapshots import SavedSnapshots
from elasticd.agent.external_checkpoints.selection import (
    CheckpointSelection,
    is_from_run,
    select_for_run,
)
from elasticd.agent.external_checkpoints.validation import CheckpointContent, CheckpointDefect
from elasticd.agent.spec import Framework, ResumeSpec

_LOCK_TIMEOUT_S = 10.0  # for an earlier scan to end
_MAX_NOTICES = 8
_NO_CONTEXT = ScanContext()


@dataclass(frozen=True)
class _PendingResume:
    """A launch that was given a checkpoint, and has not yet shown that it resumed from it."""

    checkpoint: ExternalCheckpoint
    saved_at_ns: dict[str, int]  # of the directory's entries at the launch


class CheckpointScanner:
    def __init__(self, spec: ResumeSpec, args: Sequence[str], state_dir: Path | None) -> None:
        self._spec = spec
        self._directory = ExternalDirectory(spec.directory, spec.layout)
        self._rules = RunRules(spec, args, self._directory)
        self._snapshots = SavedSnapshots(spec.snapshot_dir)
        self._launched_at_ns = time.time_ns()
        has_inner_copy = accelerate_folders.allows_other_files(spec)
        self._marker_files = RunMarkerFiles(spec.directory, state_dir, has_inner_copy)
        self._marker: RunMarker | None = None  # kept here in case every copy on disk is deleted
        self._pending_resume: _PendingResume | None = None
        self._has_warned = False
        self._lock = threading.Lock()

    def scan(
        self, purpose: ScanPurpose, run_id: str | None = None, context: ScanContext = _NO_CONTEXT
    ) -> ScanResult:
        """Scans the directory. The call blocks, and may raise OSError.

        Only a scan for a launch changes the trainer's files.
        """
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise OSError(f"{self._directory.path} is not responding")
        try:
            stored = self._marker_files.read()
            if purpose != "preview" and (conflict := self._find_other_job(stored, run_id)):
                return conflict
            if stored and run_id and stored.run_id == run_id:
                stored = self._take_over(stored)
            if purpose != "watch":
                self._directory.clear_cache()
            if purpose in ("launch", "preview"):
                return self._scan_before_launch(stored, run_id, context, purpose == "preview")
            return self._scan_after_launch(stored, run_id, context, purpose)
        finally:
            self._lock.release()

    def _find_other_job(self, marker: RunMarker | None, run_id: str | None) -> ScanResult | None:
        """Returns a refusal if another job uses the directory, or an error while that is unknown.

        Two jobs in one directory would resume from each other's checkpoints.
        """
        if marker is None or marker.run_id is None or marker.run_id == run_id:
            return None
        path = self._directory.path
        is_alive = self._marker_files.is_renewed(marker.run_id)
        if is_alive is None:
            return ScanResult(error=f"checking whether another job still uses {path}")
        if is_alive:
            refusal = f"another job is saving in {path}: give each job its own directory"
            if self._spec.default_for_script:
                refusal += ", and name it with --checkpoint-dir"
            return ScanResult(refusal_reason=refusal)
        return None

    def _take_over(self, stored: RunMarker) -> RunMarker | None:
        """Returns the marker with this node's arguments, if another node of the job wrote it.

        The nodes' arguments may differ, as in `--node_rank 1`. That is no change to the run.
        """
        if self._marker and self._marker.revision == stored.revision:
            return stored
        self._pending_resume = None
        self._save_marker(replace(stored, args_digest=self._rules.args_digest), stored)
        return self._marker

    def _scan_before_launch(
        self, stored: RunMarker | None, run_id: str | None, context: ScanContext, is_preview: bool
    ) -> ScanResult:
        previous = stored or self._marker
        needs_checkpoint = previous is None and context.has_checkpoint and self._spec.add_flags
        if needs_checkpoint and not self._directory.list_entries():
            return ScanResult(refusal_reason=refusals.for_unshared_directory(self._directory.path))
        decision = RunDecision(previous) if previous else None
        if previous and previous.run_id == run_id and not is_preview:
            # The last generation may have ended before a scan could apply its report.
            decision = self._rules.check_trainer(previous, context, self._launched_at_ns)
            self._save_marker(decision.marker, stored)
            stored = self._marker
        if decision is None or not decision.refusal:
            decision = self._rules.choose_run(decision.marker if decision else None)
        if decision.refusal:
            return ScanResult(refusal_reason=decision.refusal)
        if context.needs_empty_directory and self._has_only_own_files():
            self._snapshots.remove_all()
            (self._directory.path / run_marker.FILE_NAME).unlink(missing_ok=True)
            decision = replace(decision, marker=self._rules.abandon_snapshots(decision.marker))
        entries = self._directory.list_entries(decision.marker.followed)
        selection = select_for_run(self._directory, entries, decision.marker)
        is_same_series = previous and previous.snapshot_series == decision.marker.snapshot_series
        is_in_memory = context.has_snapshot_in_memory and bool(is_same_series)
        notices = list(decision.notices)
        decision = self._check_saved_work(decision.marker, selection, is_in_memory)
        if decision.refusal:
            return ScanResult(refusal_reason=decision.refusal)
        notices += decision.notices
        marker = decision.marker
        launch = self._describe_launch(marker, context, selection.newest)
        if not is_preview:
            notices += self._prepare_directory(entries, marker, selection)
            self._record_launch(marker, stored, run_id, selection)
            saved_at_ns = {entry.name: entry.saved_at_ns for entry in entries}
            newest = None if launch.trusts_callback else selection.newest
            self._pending_resume = _PendingResume(newest, saved_at_ns) if newest else None
        return ScanResult(
            selection.newest,
            tuple(notices[:_MAX_NOTICES]),
            snapshot_step=marker.snapshot_step,
            launch=launch,
        )

    def _check_saved_work(
        self, marker: RunMarker, selection: CheckpointSelection, is_in_memory: bool
    ) -> RunDecision:
        """Refuses a start that would lose the run's work, and decides whether snapshots count."""
        newest = selection.newest
        on_disk = self._snapshots.newest(marker.snapshot_series)
        is_off = self._spec.snapshot_every == 0
        if not (newest or self._spec.fresh or marker.is_finished):
            if refusal := refusals.for_lost_work(marker, selection, bool(on_disk) or is_in_memory):
                return RunDecision(marker, refusal)
            if on_disk and is_off:
                return RunDecision(marker, refusals.for_snapshots_off(on_disk))
        if on_disk or is_in_memory:
            if is_set_back(marker, newest):
                notice = "the trainer's checkpoints were set back, so later snapshots are not used"
                return RunDecision(self._rules.abandon_snapshots(marker), notices=(notice,))
            if not is_off:
                step = on_disk.step if on_disk else None
                return RunDecision(replace(marker, snapshot_step=step))
        # A new series also hides a copy that was saved elsewhere, so keep one that was never used.
        has_lost_snapshot = on_disk or marker.snapshot_step or is_set_back(marker, newest)
        return RunDecision(self._rules.abandon_snapshots(marker) if has_lost_snapshot else marker)

    def _record_launch(
        self,
        marker: RunMarker,
        stored: RunMarker | None,
        run_id: str | None,
        selection: CheckpointSelection,
    ) -> None:
        # Only the callback can tell whether a snapshot fits changed arguments.
        has_only_snapshot = marker.snapshot_step and not selection.newest
        marker = replace(
            marker,
            last_checkpoint=selection.newest,
            content=selection.content,
            args_digest=marker.args_digest if has_only_snapshot else self._rules.args_digest,
            is_finished=False,
            has_failed=False,
            run_id=run_id,
            layout=self._spec.layout,
        )
        self._save_marker(marker, stored)
        self._launched_at_ns = time.time_ns()

    def _describe_launch(
        self, marker: RunMarker, context: ScanContext, given: ExternalCheckpoint | None
    ) -> TrainerLaunch:
        spec, framework = self._spec, self._spec.layout.framework
        # An Accelerate loop that gets no flag can restore a snapshot, but no earlier folder.
        callback_adopts = spec.adopts_existing and framework is not Framework.ACCELERATE
        may_omit = spec.has_optional_flags and (marker.has_callback or callback_adopts)
        omits_flags = may_omit and (marker.rejects_flags or context.omits_flags)
        is_trusted = marker.has_callback and framework is Framework.LIGHTNING
        if given and framework is Framework.HUGGING_FACE:
            is_trusted = validation.names_training_call(Path(given.path))
        return TrainerLaunch(
            marker.snapshot_series, may_omit, omits_flags, is_trusted, self._has_only_own_files()
        )

    def _has_only_own_files(self) -> bool:
        """Returns whether the directory would be empty without the snapshots."""
        if not self._spec.snapshot_dir.exists():
            return False
        own_names = (self._spec.snapshot_dir.name, run_marker.FILE_NAME)
        return all(path.name in own_names for path in self._directory.path.iterdir())

    def _scan_after_launch(
        self,
        stored: RunMarker | None,
        run_id: str | None,
        context: ScanContext,
        purpose: ScanPurpose,
    ) -> ScanResult:
        marker = stored or self._marker
        if marker is None or (marker.run_id != run_id and purpose not in ("watch", "finish")):
            return ScanResult()  # this run was not allowed to start
        marker = replace(marker, run_id=run_id)
        decision = self._rules.check_trainer(marker, context, self._launched_at_ns)
        marker, notices = decision.marker, list(decision.notices)
        entries = self._directory.list_entries(marker.followed)
        refusal = decision.refusal or self._verify_resume(entries, context)
        selection = CheckpointSelection()
        if not refusal:
            selection = select_for_run(self._directory, entries, marker)
        marker = self._record_saves(marker, selection, context.is_live)
        weights_only = selection.problems(CheckpointDefect.WEIGHTS_ONLY)
        if weights_only and not (selection.newest or self._has_warned):
            name, problem = next(iter(weights_only.items()))
            notices.append(f"a restart could not resume from {name}: {problem}")
            self._has_warned = True
        if purpose in ("succeeded", "failed", "stopped"):
            marker = replace(
                marker,
                run_id=None,
                is_finished=purpose == "succeeded",
                has_failed=purpose == "failed",
            )
        self._save_marker(marker, stored)
        if purpose == "succeeded":
            self._snapshots.remove_all()
        return ScanResult(
            selection.newest, tuple(notices), refusal, snapshot_step=marker.snapshot_step
        )

    def _record_saves(
        self, marker: RunMarker, selection: CheckpointSelection, is_live: bool
    ) -> RunMarker:
        """Notes the run's newest checkpoint and snapshot. A new one makes older series useless."""
        newest, before = selection.newest, marker
        # If the checkpoints of a paused job are set back, the next launch must still notice that.
        if newest and (is_live or not is_set_back(marker, newest)):
            marker = replace(marker, last_checkpoint=newest, content=selection.content)
        if marker.last_checkpoint != before.last_checkpoint:
            self._snapshots.remove_other_series(marker.snapshot_series)
        if snapshot := self._snapshots.newest(marker.snapshot_series):
            marker = replace(marker, snapshot_step=snapshot.step)
        elif is_live:  # a later training call has deleted it
            marker = replace(marker, snapshot_step=None)
        return marker

    def _verify_resume(self, entries: Sequence[DirectoryEntry], context: ScanContext) -> str | None:
        """Returns why the job must end, if its first save shows that it did not resume."""
        pending = self._pending_resume
        if pending is None or pending.checkpoint.step is None:
            return None
        if context.trainer.is_attached and (context.start_step or 0) >= pending.checkpoint.step:
            self._pending_resume = None  # a later training call may well save a lower step
            return None
        new_steps = {}
        is_outside = self._directory.path not in Path(pending.checkpoint.path).parents
        for entry in entries:
            if entry.is_outside and not is_outside:
                continue  # saved by an earlier stage of the script
            if entry.is_pointer or pending.saved_at_ns.get(entry.name) == entry.saved_at_ns:
                continue
            result = self._directory.validate(entry)
            is_full = result.defect is None and result.content is CheckpointContent.OPTIMIZER
            if is_full and result.step is not None and result.is_step_certain:
                new_steps[entry.name] = result.step
        if not new_steps:
            return None
        name, step = max(new_steps.items(), key=lambda item: item[1])
        given = pending.checkpoint
        if step >= pending.checkpoint.step:
            self._pending_resume = None
            return None
        return (
            f"the script was given {given.path}, of step {given.step}, but has now saved step "
            f"{step}, so it did not resume: make it load the checkpoint that it is given, and "
            f"delete {self._directory.path / name}"
        )

    def _prepare_directory(
        self, entries: Sequence[DirectoryEntry], marker: RunMarker, selection: CheckpointSelection
    ) -> list[str]:
        """Makes a script that searches the directory itself find the selected checkpoint.

        Returns a notice for each newer checkpoint that was skipped.
        """
        directory = self._directory
        notices = []
        for name, problem in selection.problems(CheckpointDefect.INCOMPLETE).items():
            action = "set aside" if directory.try_to_mark_incomplete(name) else "skipped"
            notices.append(f"{action} the incomplete checkpoint {name}: {problem}")
        for name, problem in selection.problems(CheckpointDefect.WEIGHTS_ONLY).items():
            notices.append(f"skipped the checkpoint {name}: {problem}")
        if selection.newest:
            directory.write_pointer(Path(selection.newest.path).name)
        elif any(entry.is_pointer and is_from_run(entry, marker) for entry in entries):
            initial = marker.initial_pointer
            still_exists = initial and (directory.path / initial).exists()
            directory.write_pointer(initial if still_exists else None)
        return notices

    def _save_marker(self, marker: RunMarker, stored: RunMarker | None) -> None:
        if marker != stored:
            marker = replace(marker, revision=1 + (stored or marker).revision)
            self._marker_files.write(marker)
        else:
            self._marker_files.renew()
        self._marker = marker
