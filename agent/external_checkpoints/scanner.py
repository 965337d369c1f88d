"""Chooses the checkpoint that a trainer resumes from, or finds why the job must not start."""

import hashlib
import json
import shlex
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.external_checkpoints import ScanPurpose, ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints import resume_args
from elasticd.agent.external_checkpoints.directory import DirectoryEntry, ExternalDirectory
from elasticd.agent.external_checkpoints.run_marker import RunMarker, RunMarkerFiles
from elasticd.agent.external_checkpoints.selection import (
    CheckpointSelection,
    is_from_run,
    select_for_run,
    select_newest,
)
from elasticd.agent.external_checkpoints.validation import CheckpointContent, CheckpointDefect
from elasticd.agent.spec import Framework, ResumeSpec

_LOCK_TIMEOUT_S = 10.0  # for an earlier scan to end
_MAX_NOTICES = 8


@dataclass(frozen=True)
class _PendingResume:
    """A launch that was given a checkpoint, and has not yet shown that it resumed from it."""

    checkpoint: ExternalCheckpoint
    saved_at_ns: dict[str, int]  # of the directory's entries at the launch


class CheckpointScanner:
    def __init__(self, spec: ResumeSpec, args: Sequence[str], state_dir: Path | None) -> None:
        self._spec = spec
        self._args = args
        self._args_digest = hashlib.sha256(json.dumps(args).encode()).hexdigest()[:16]
        self._directory = ExternalDirectory(spec.directory, spec.layout)
        self._marker_files = RunMarkerFiles(spec.directory, state_dir)
        self._marker: RunMarker | None = None  # kept here in case every copy on disk is deleted
        self._pending_resume: _PendingResume | None = None
        self._has_warned = False
        self._lock = threading.Lock()

    def scan(self, purpose: ScanPurpose, run_id: str | None = None) -> ScanResult:
        """Scans the directory. The call blocks, and may raise OSError.

        Only a scan for a launch changes the trainer's files.
        """
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise OSError(f"{self._directory.path} is not responding")
        try:
            stored = self._marker_files.read()
            if purpose != "preview" and (conflict := self._find_other_job(stored, run_id)):
                return conflict
            if purpose != "watch":
                self._directory.clear_cache()
            if purpose in ("launch", "preview"):
                return self._scan_before_launch(stored, run_id, is_preview=purpose == "preview")
            return self._scan_after_launch(stored, run_id, purpose)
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
            return ScanResult(refusal_reason=refusal)
        return None

    def _scan_before_launch(
        self, stored: RunMarker | None, run_id: str | None, is_preview: bool
    ) -> ScanResult:
        entries = self._directory.list_entries()
        saved_at_ns = {entry.name: entry.saved_at_ns for entry in entries}
        notices = []
        marker = stored or self._marker
        if marker is None or self._is_new_run(marker):
            existing = select_newest(self._directory, entries)
            has_finished = marker is not None and marker.is_finished
            if refusal := self._check_existing_checkpoints(existing, has_finished):
                return ScanResult(refusal_reason=refusal)
            if existing.newest:
                notices.append(f"{existing.newest.path} is from before this run, and is left as is")
            marker = RunMarker(
                directory=str(self._directory.path),
                initial_mtimes_ns=saved_at_ns,
                initial_pointer=self._directory.read_pointer(),
                args_digest=self._args_digest,
            )
        selection = select_for_run(self._directory, entries, marker)
        may_launch = selection.newest or self._spec.fresh or marker.is_finished
        if not may_launch and (loss := _describe_loss(marker, selection)):
            return ScanResult(refusal_reason=loss)
        if not is_preview:
            notices += self._prepare_directory(entries, marker, selection)
            marker = replace(
                marker,
                last_checkpoint=selection.newest,
                content=selection.content,
                args_digest=self._args_digest,
                is_finished=False,
                has_failed=False,
                run_id=run_id,
            )
            self._save_marker(marker, stored)
            newest = selection.newest
            self._pending_resume = _PendingResume(newest, saved_at_ns) if newest else None
        return ScanResult(selection.newest, tuple(notices[:_MAX_NOTICES]))

    def _is_new_run(self, marker: RunMarker) -> bool:
        """Returns whether this launch begins a new run, instead of continuing the marker's.

        After a failure, changed arguments may be a fix or the next experiment of a sweep, so the
        run continues only if they ask to resume. A stopped run continues with any arguments,
        because those of a requeued job may contain a new address or time.
        """
        have_args_changed = marker.args_digest != self._args_digest
        if marker.is_finished:
            return have_args_changed or self._spec.fresh
        if not (marker.has_failed and have_args_changed):
            return False
        if marker.last_checkpoint is None:
            return True
        return not resume_args.already_resumes(self._args, self._spec, marker.last_checkpoint)

    def _scan_after_launch(
        self, stored: RunMarker | None, run_id: str | None, purpose: ScanPurpose
    ) -> ScanResult:
        marker = stored or self._marker
        if marker is None or (marker.run_id != run_id and purpose not in ("watch", "finish")):
            return ScanResult()  # this run was not allowed to start
        marker = replace(marker, run_id=run_id)
        entries = self._directory.list_entries()
        notices = []
        refusal = self._verify_resume(entries)
        selection = CheckpointSelection()
        if not refusal:
            selection = select_for_run(self._directory, entries, marker)
        weights_only = selection.problems(CheckpointDefect.WEIGHTS_ONLY)
        if selection.newest:
            marker = replace(marker, last_checkpoint=selection.newest, content=selection.content)
        elif weights_only and not self._has_warned:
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
        return ScanResult(selection.newest, tuple(notices), refusal)

    def _check_existing_checkpoints(
        self, existing: CheckpointSelection, has_finished: bool
    ) -> str | None:
        """Returns why a new run must not start, given the checkpoints already in its directory.

        They may be this job's, from before it moved to elasticd, or another experiment's. Only the
        user knows, and says so with the script's arguments or with `--fresh`.
        """
        spec = self._spec
        newest = existing.newest
        weights_only = list(existing.problems(CheckpointDefect.WEIGHTS_ONLY))
        if spec.layout.framework is Framework.LIGHTNING:
            # Lightning overwrites no other run's files, so only an unfinished run is at risk.
            weights_only = []
            if has_finished:
                newest = None
        paths = [self._directory.path / name for name in weights_only]
        if newest:
            paths.append(Path(newest.path))
        if spec.fresh or not paths or resume_args.refers_to_path(self._args, paths[0]):
            return None
        checkpoint = newest or ExternalCheckpoint(str(paths[0]), None, 0)
        if resume_args.already_resumes(self._args, spec, checkpoint):
            return None
        problem = f"{checkpoint.path} is from before this run, which would start from step 0"
        fixes = "use another directory, or pass --fresh, which lets the trainer overwrite it"
        if newest is None:
            return f"{problem}: {fixes}"
        flags = shlex.join(resume_args.resume_flags(spec, checkpoint))
        return f"{problem}. To resume from it, give the script {flags}. Otherwise {fixes}"

    def _verify_resume(self, entries: Sequence[DirectoryEntry]) -> str | None:
        """Returns why the job must end, if its first save shows that it did not resume."""
        pending = self._pending_resume
        if pending is None or pending.checkpoint.step is None:
            return None
        new_steps = {}
        for entry in entries:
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


def _describe_loss(marker: RunMarker, selection: CheckpointSelection) -> str | None:
    """Returns what a start from step 0 would lose, for a run that has nothing to resume from."""
    weights_only = selection.problems(CheckpointDefect.WEIGHTS_ONLY)
    last = marker.last_checkpoint
    if last and not any(last.path.endswith(f"/{name}") for name in weights_only):
        incomplete = selection.problems(CheckpointDefect.INCOMPLETE)
        condition = f"is corrupt ({min(incomplete.values())})" if incomplete else "has vanished"
        return (
            f"this run saved {last.path}, which {condition}, and it has no other checkpoint to "
            "resume from: put one back, or start from step 0 with --fresh"
        )
    if not weights_only:
        return None
    name, problem = next(iter(weights_only.items()))
    return (
        f"this run saved {Path(marker.directory, name)}, but cannot resume from it: {problem}. "
        "Make the trainer save its full state, and start from step 0 with --fresh"
    )
