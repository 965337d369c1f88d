"""Finds why a run must not start from step 0, and names the fix."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from elasticd.agent.core.model.external_checkpoints import TrainerReport
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints import resume_args
from elasticd.agent.external_checkpoints.run_marker import RunMarker
from elasticd.agent.external_checkpoints.saved_snapshots import SavedSnapshot
from elasticd.agent.external_checkpoints.selection import CheckpointSelection
from elasticd.agent.external_checkpoints.validation import CheckpointDefect
from elasticd.agent.spec import Framework, ResumeSpec

_START_OVER = "use another directory, or pass --fresh, which lets the trainer overwrite it"


def checkpoint_at_risk(
    spec: ResumeSpec, existing: CheckpointSelection
) -> ExternalCheckpoint | None:
    """Returns what a new run would endanger among the checkpoints that are already there."""
    weights_only = list(existing.problems(CheckpointDefect.WEIGHTS_ONLY))
    # Lightning overwrites no other run's files, so only a run that could go on is at risk.
    if weights_only and spec.layout.framework is not Framework.LIGHTNING:
        return existing.newest or ExternalCheckpoint(str(spec.directory / weights_only[0]), None, 0)
    return existing.newest


def for_existing_checkpoints(
    spec: ResumeSpec, args: Sequence[str], existing: CheckpointSelection
) -> str | None:
    """Returns why a new run must not start, given the checkpoints already in its directory.

    They may be this job's, from before it moved to elasticd, or another experiment's. Only the
    user knows, and says so with the script's arguments, `--resume-existing` or `--fresh`.
    """
    checkpoint = checkpoint_at_risk(spec, existing)
    if checkpoint is None or resume_args.already_resumes(args, spec, checkpoint):
        return None
    newer = [spec.directory / name for name in existing.problems(CheckpointDefect.WEIGHTS_ONLY)]
    if any(resume_args.refers_to_path(args, path) for path in [*newer[:1], Path(checkpoint.path)]):
        return None
    if existing.newest is None:
        return f"{_describe_earlier(checkpoint.path)}: {_START_OVER}"
    flags = shlex.join(resume_args.resume_flags(spec, checkpoint))
    return (
        f"{_describe_earlier(checkpoint.path)}. To resume from it, pass --resume-existing, or "
        f"give the script {flags}. Otherwise {_START_OVER}"
    )


def for_existing_snapshot(snapshot: SavedSnapshot) -> str:
    return (
        f"{_describe_earlier(snapshot.path)}. To resume from it, give the script the arguments of "
        f"the run that saved it, and pass --resume-existing. Otherwise {_START_OVER}"
    )


def for_other_directory(checkpoint: ExternalCheckpoint, trainer: TrainerReport) -> str:
    """Describes an earlier checkpoint in a directory that elasticd was not told about."""
    directory = Path(trainer.versions_root or trainer.directory)
    if trainer.versions_root and not Path(trainer.directory).parent.name.startswith("version_"):
        directory = directory.parent  # the layout finds other names only one level further down
    return (
        f"{_describe_earlier(checkpoint.path)}. To resume from it, pass --checkpoint-dir "
        f"{shlex.quote(str(directory))} --resume-existing. Otherwise {_START_OVER}"
    )


def for_moved_trainer(marker: RunMarker, directory: str) -> str:
    return (
        f"the unfinished run of this script saves in {marker.trainer_root}, but the trainer now "
        f"saves in {directory}. To begin a new run, start the job again. To continue the old one, "
        f"pass --checkpoint-dir {shlex.quote(marker.trainer_root)} --resume-existing"
    )


def for_unshared_directory(directory: Path) -> str:
    return (
        f"this job has saved a checkpoint, but its new leader finds nothing in {directory}: give "
        "all nodes the same --checkpoint-dir, on a file system that they share"
    )


def for_ignored_flag(checkpoint: str) -> str:
    return (
        f"the script's arguments ask it to resume, but it has started from step 0 beside "
        f"{checkpoint}. To resume from that, pass --resume-existing. Otherwise {_START_OVER}"
    )


def for_ignored_snapshot(marker: RunMarker) -> str:
    return (
        f"this run has only a snapshot, of step {marker.snapshot_step}, which does not fit the "
        "script's new arguments: undo the change, or start from step 0 with --fresh"
    )


def for_lost_work(
    marker: RunMarker, selection: CheckpointSelection, has_snapshot: bool
) -> str | None:
    """Returns what a start would lose, for a run that has no checkpoint to resume from.

    A snapshot makes up for checkpoints that are unusable, but not for ones that were deleted: the
    user may have meant to start over.
    """
    weights_only = selection.problems(CheckpointDefect.WEIGHTS_ONLY)
    incomplete = selection.problems(CheckpointDefect.INCOMPLETE)
    last = marker.last_checkpoint
    if has_snapshot and (last is None or Path(last.path).exists()):
        return None
    if last and all(Path(last.path) != Path(marker.directory, name) for name in weights_only):
        condition = f"is corrupt ({min(incomplete.values())})" if incomplete else "has vanished"
        return (
            f"this run saved {last.path}, which {condition}, and it has no other checkpoint to "
            "resume from: put one back, or start from step 0 with --fresh"
        )
    if marker.snapshot_step:
        return (
            f"this run saved only a snapshot, of step {marker.snapshot_step}, which has vanished "
            f"from {marker.directory}: put it back, or start from step 0 with --fresh"
        )
    if not weights_only:
        return None
    name, problem = next(iter(weights_only.items()))
    return (
        f"this run saved {Path(marker.directory, name)}, but cannot resume from it: {problem}. "
        "Make the trainer save its full state, and start from step 0 with --fresh"
    )


def for_snapshots_off(snapshot: SavedSnapshot) -> str:
    return (
        f"this run has saved only the snapshot {snapshot.path}, and snapshots are now off: turn "
        "them on again, or start from step 0 with --fresh"
    )


def _describe_earlier(path: str | Path) -> str:
    return f"{path} is from before this run, which would start from step 0"
