"""Decides which run a launch belongs to, and which of that run's saved states still count.

All methods block, and may raise OSError.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.external_checkpoints import ScanContext, TrainerReport
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints import refusals, resume_args
from elasticd.agent.external_checkpoints.directory import DirectoryEntry, ExternalDirectory
from elasticd.agent.external_checkpoints.run_marker import RunMarker
from elasticd.agent.external_checkpoints.saved_snapshots import (
    SavedSnapshot,
    SavedSnapshots,
    new_series,
)
from elasticd.agent.external_checkpoints.selection import select_newest
from elasticd.agent.spec import Framework, ResumeSpec

_MAX_FOLLOWED_DIRECTORIES = 16
# The snapshot of a run that failed this soon does not hold up the next attempt.
_EARLY_FAILURE_S = 600.0


@dataclass(frozen=True)
class RunDecision:
    marker: RunMarker
    refusal: str | None = None
    notices: tuple[str, ...] = ()


class RunRules:
    def __init__(self, spec: ResumeSpec, args: Sequence[str], directory: ExternalDirectory) -> None:
        self._spec = spec
        self._args = args
        self._directory = directory
        self._snapshots = SavedSnapshots(spec.snapshot_dir)
        command = [spec.default_for_script, *args] if spec.default_for_script else args
        self.args_digest = hashlib.sha256(json.dumps(command).encode()).hexdigest()[:16]

    def choose_run(self, marker: RunMarker | None) -> RunDecision:
        """Continues the marker's run, or begins a new one if the directory allows that."""
        if marker is None or self._is_new_run(marker):
            return self._begin_run(marker)
        have_args_changed = marker.args_digest != self.args_digest
        if have_args_changed:
            marker = replace(marker, rejects_flags=False)
        # After a failure, changed arguments continue the run only by asking for a checkpoint.
        if marker.is_finished or (marker.has_failed and have_args_changed):
            marker = self.abandon_snapshots(marker)
        if self._spec.has_callback and not marker.snapshot_series:  # as in a marker of release 0.1
            marker = self.abandon_snapshots(marker)
        return RunDecision(marker)

    def abandon_snapshots(self, marker: RunMarker) -> RunMarker:
        series = new_series() if self._spec.has_callback else ""
        return replace(marker, snapshot_series=series, snapshot_step=None)

    def check_trainer(self, marker: RunMarker, context: ScanContext, began_ns: int) -> RunDecision:
        """Applies what the callback has reported about a launch that began at `began_ns`."""
        trainer, start_step = context.trainer, context.start_step
        if not trainer.is_attached or start_step is None:
            return RunDecision(marker)
        marker = replace(marker, has_callback=True, rejects_flags=context.omits_flags)
        if marker.args_digest != self.args_digest:
            if start_step == 0 and not self._spec.fresh:
                return RunDecision(marker, refusals.for_ignored_snapshot(marker))
            marker = replace(marker, args_digest=self.args_digest)
        if not trainer.directory:
            return RunDecision(marker)
        if not self._directory.covers(Path(trainer.directory)):
            return self._follow(marker, trainer, start_step, began_ns)
        if marker.expected_checkpoint and start_step == 0 and not marker.has_saved_work:
            refusal = refusals.for_ignored_flag(marker.expected_checkpoint)
            return RunDecision(replace(marker, is_refused=True), refusal)
        return RunDecision(marker)

    def _is_new_run(self, marker: RunMarker) -> bool:
        """Returns whether this launch begins a new run, instead of continuing the marker's.

        After a failure, changed arguments may be a fix or the next experiment of a sweep, so the
        run continues only if they ask to resume. A stopped run continues with any arguments,
        because those of a requeued job may contain a new address or time. In the framework's
        default directory it does not, since any other script saves there too. Nor does a finished
        run, since such a script has its settings in its code.
        """
        spec = self._spec
        have_args_changed = marker.args_digest != self.args_digest
        adopts_now = spec.adopts_existing and marker.initial_mtimes_ns and not marker.has_saved_work
        if marker.is_refused or adopts_now:
            return True
        if marker.is_finished:
            return have_args_changed or spec.fresh or bool(spec.default_for_script)
        if not (have_args_changed and (marker.has_failed or spec.default_for_script)):
            return False
        if marker.last_checkpoint is None:
            return True
        return not resume_args.already_resumes(self._args, spec, marker.last_checkpoint)

    def _begin_run(self, previous: RunMarker | None) -> RunDecision:
        spec, directory = self._spec, self._directory
        entries = directory.list_entries()
        marker = RunMarker(
            directory=str(directory.path),
            initial_mtimes_ns={entry.name: entry.saved_at_ns for entry in entries},
            initial_pointer=directory.read_pointer(),
            args_digest=self.args_digest,
            began_at=time.time(),
        )
        marker = self.abandon_snapshots(marker)
        existing = select_newest(directory, entries)
        newest = existing.newest
        # A snapshot beside checkpoints may be from a course of training that the user has undone.
        snapshot = None if newest else self._find_snapshot_of(previous)
        if spec.adopts_existing:
            if snapshot:  # it may not fit these arguments
                marker = replace(marker, snapshot_series=snapshot.series, args_digest="")
            return RunDecision(replace(marker, initial_mtimes_ns={}, initial_pointer=None))
        notices = (f"{newest.path} is from before this run, and is left as is",) if newest else ()
        # Lightning overwrites no other run's files, so only an unfinished run is at risk.
        has_finished = previous is not None and previous.is_finished
        if spec.fresh or (has_finished and spec.layout.framework is Framework.LIGHTNING):
            return RunDecision(replace(marker, may_start_over=True), notices=notices)
        refusal = refusals.for_existing_checkpoints(spec, self._args, existing)
        if snapshot and not (refusal or _has_failed_early(previous, snapshot)):
            refusal = refusals.for_existing_snapshot(snapshot)
        if newest and spec.add_flags and resume_args.already_resumes(self._args, spec, newest):
            marker = replace(marker, expected_checkpoint=newest.path)
        return RunDecision(marker, refusal or self._check_scripts_directory(), notices)

    def _find_snapshot_of(self, previous: RunMarker | None) -> SavedSnapshot | None:
        if not self._spec.has_callback or (previous and previous.is_refused):
            return None
        return self._snapshots.newest(previous.snapshot_series if previous else "*")

    def _check_scripts_directory(self) -> str | None:
        """Checks the directory that the script's arguments name, if `--checkpoint-dir` differs."""
        path = self._spec.scripts_directory
        # Lightning's root directory may hold the logs of any number of other experiments.
        if path is None or self._spec.layout.framework is Framework.LIGHTNING:
            return None
        spec = replace(self._spec, directory=path)
        other = ExternalDirectory(path, spec.layout)
        entries = other.list_entries() if path.is_dir() else []
        existing = select_newest(other, entries)
        if existing.newest is None or self._directory.covers(Path(existing.newest.path).parent):
            return None
        if refusals.for_existing_checkpoints(spec, self._args, existing) is None:
            return None
        return refusals.for_other_directory(existing.newest, TrainerReport(directory=str(path)))

    def _follow(
        self, marker: RunMarker, trainer: TrainerReport, start_step: int, began_ns: int
    ) -> RunDecision:
        """Adds the directory in which the trainer really saves to those that are scanned."""
        last = marker.last_checkpoint
        if trainer.directory in marker.followed or (last and not marker.followed):
            return RunDecision(marker)
        root = trainer.versions_root or trainer.directory
        is_new_launch = marker.trainer_root and marker.following_run_id != marker.run_id
        if self._spec.default_for_script and is_new_launch and root != marker.trainer_root:
            refusal = refusals.for_moved_trainer(marker, root)
            return RunDecision(replace(marker, is_refused=True), refusal)
        earlier = self._list_earlier(marker, trainer, began_ns)
        at_risk = refusals.checkpoint_at_risk(self._spec, select_newest(self._directory, earlier))
        may_start = start_step > 0 or marker.may_start_over or root == marker.trainer_root
        if at_risk and not (
            may_start or resume_args.refers_to_path(self._args, Path(at_risk.path))
        ):
            refusal = refusals.for_other_directory(at_risk, trainer)
            return RunDecision(replace(marker, is_refused=True), refusal)
        notices = (
            () if marker.followed else (f"the trainer saves in {root}, so elasticd looks there",)
        )
        in_directory = [e for e in earlier if Path(e.name).parent == Path(trainer.directory)]
        marker = replace(
            marker,
            initial_mtimes_ns=marker.initial_mtimes_ns
            | {e.name: e.saved_at_ns for e in in_directory},
            followed=_with_directory(marker.followed, trainer.directory, last),
            trainer_root=root,
            following_run_id=marker.run_id,
        )
        return RunDecision(marker, notices=notices)

    def _list_earlier(
        self, marker: RunMarker, trainer: TrainerReport, began_ns: int
    ) -> list[DirectoryEntry]:
        """Returns the entries in the trainer's directories that are older than this launch."""
        versions = (
            Path(trainer.versions_root).glob("*/checkpoints") if trainer.versions_root else ()
        )
        directories = {trainer.directory, *map(str, versions)} - set(marker.followed)
        entries = self._directory.list_entries(sorted(directories))
        return [entry for entry in entries if entry.is_outside and entry.saved_at_ns < began_ns]


def is_set_back(marker: RunMarker, newest: ExternalCheckpoint | None) -> bool:
    """Returns whether the user has deleted the run's last checkpoint, or put an older one there."""
    last = marker.last_checkpoint
    if last is None:
        return False
    if newest is None:
        return not Path(last.path).exists()
    has_lower_step = (newest.step or 0) < (last.step or 0)
    if newest.path == last.path:
        return has_lower_step
    # A copy from a backup has a new time. If the last checkpoint still exists, it is corrupt.
    return (has_lower_step or newest.at < last.at) and not Path(last.path).exists()


def _has_failed_early(previous: RunMarker | None, snapshot: SavedSnapshot) -> bool:
    """Returns whether the run failed as it began, as when its batch size is too large."""
    if previous is None or not previous.has_failed:
        return False
    return snapshot.saved_at < previous.began_at + _EARLY_FAILURE_S


def _with_directory(
    followed: tuple[str, ...], directory: str, last: ExternalCheckpoint | None
) -> tuple[str, ...]:
    """Adds a directory. Of too many, drops the oldest that does not hold the last checkpoint."""
    needed = str(Path(last.path).parent) if last else None
    recent = followed[-_MAX_FOLLOWED_DIRECTORIES:]
    return (*(path for path in followed if path == needed or path in recent), directory)
