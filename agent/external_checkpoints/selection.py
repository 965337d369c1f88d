"""Selects the newest checkpoint in a directory that its trainer can resume from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.directory import DirectoryEntry, ExternalDirectory
from elasticd.agent.external_checkpoints.run_marker import RunMarker
from elasticd.agent.external_checkpoints.validation import (
    CheckpointContent,
    CheckpointDefect,
    ValidationResult,
)
from elasticd.agent.spec import Framework

_HAS_LESS_STATE = ValidationResult(
    defect=CheckpointDefect.WEIGHTS_ONLY,
    problem="it holds less state than this run's other checkpoints",
)


@dataclass(frozen=True)
class CheckpointSelection:
    newest: ExternalCheckpoint | None = None
    content: CheckpointContent = CheckpointContent.UNKNOWN
    skipped: dict[str, ValidationResult] = field(default_factory=dict)  # the newer ones, by name

    def problems(self, defect: CheckpointDefect) -> dict[str, str]:
        """Returns the problem of each skipped checkpoint that has this defect, by name."""
        return {
            name: result.problem for name, result in self.skipped.items() if result.defect is defect
        }


def select_newest(
    directory: ExternalDirectory,
    entries: Sequence[DirectoryEntry],
    min_content: CheckpointContent = CheckpointContent.UNKNOWN,
) -> CheckpointSelection:
    """Selects the newest of the checkpoints that hold the most state.

    A checkpoint that holds less than `min_content` is skipped.
    """
    best = CheckpointSelection()
    skipped: dict[str, ValidationResult] = {}
    for entry in entries:
        if entry.is_pointer:
            continue
        result = directory.validate(entry)
        is_better = best.newest is None or result.content > best.content
        if result.defect is None and result.content >= min_content and is_better:
            path = str(directory.path / entry.name)
            saved_at = entry.saved_at_ns / 1e9
            checkpoint = ExternalCheckpoint(path, result.step, saved_at, result.world_size)
            best = CheckpointSelection(checkpoint, result.content, dict(skipped))
            if best.content is CheckpointContent.OPTIMIZER:
                break
        skipped[entry.name] = result if result.defect else _HAS_LESS_STATE
    return best if best.newest else CheckpointSelection(skipped=skipped)


def select_for_run(
    directory: ExternalDirectory, entries: Sequence[DirectoryEntry], marker: RunMarker
) -> CheckpointSelection:
    """Selects among this run's checkpoints, excluding any that is newer than the pointer's."""
    own_entries = [entry for entry in entries if is_from_run(entry, marker)]
    if any(entry.is_outside for entry in own_entries):
        # The trainer of an earlier stage may save outside the directory that the user has named.
        inside = select_newest(directory, [entry for entry in own_entries if not entry.is_outside])
        return inside if inside.newest else select_newest(directory, own_entries, marker.content)
    if directory.layout.pointer is None:
        return select_newest(directory, own_entries, marker.content)
    candidates = [entry for entry in own_entries if not entry.is_pointer]
    committed_names = []
    if any(entry.is_pointer for entry in own_entries):
        committed_names.append(directory.read_pointer())
    if marker.last_checkpoint:
        committed_names.append(Path(marker.last_checkpoint.path).name)
    for name in committed_names:
        for index, entry in enumerate(candidates):
            if entry.name != name:
                continue
            if directory.validate(entry).defect is not CheckpointDefect.NOT_A_CHECKPOINT:
                return select_newest(directory, candidates[index:])
    # Nothing is committed. DeepSpeed's files show whether a save is complete. Megatron's do not,
    # so its newest checkpoint cannot be trusted.
    if directory.layout.framework is Framework.MEGATRON and marker.last_checkpoint is None:
        candidates = candidates[1:]
    return select_newest(directory, candidates)


def is_from_run(entry: DirectoryEntry, marker: RunMarker) -> bool:
    """Returns whether the entry was written since the run's first start."""
    return marker.initial_mtimes_ns.get(entry.name) not in (entry.saved_at_ns, entry.changed_at_ns)
