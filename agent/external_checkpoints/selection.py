"""Chooses the newest checkpoint in a folder that its trainer can resume from."""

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

    def problems(self, flaw: CheckpointDefect) -> dict[str, str]:
        return {name: one.problem for name, one in self.skipped.items() if one.defect is flaw}


def select_newest(
    folder: ExternalDirectory,
    entries: Sequence[DirectoryEntry],
    min_content: CheckpointContent = CheckpointContent.UNKNOWN,
) -> CheckpointSelection:
    """Chooses the newest of the checkpoints that hold the most, and at least `least`."""
    best, newer = CheckpointSelection(), dict[str, ValidationResult]()
    for entry in entries:
        if entry.is_pointer:
            continue
        contents = folder.validate(entry)
        is_better = best.newest is None or contents.content > best.content
        if contents.defect is None and contents.content >= min_content and is_better:
            path, saved_at = str(folder.path / entry.name), entry.saved_at_ns / 1e9
            resume = ExternalCheckpoint(path, contents.step, saved_at, contents.world_size)
            best = CheckpointSelection(resume, contents.content, dict(newer))
            if best.content is CheckpointContent.OPTIMIZER:
                break
        newer[entry.name] = contents if contents.defect else _HAS_LESS_STATE
    return best if best.newest else CheckpointSelection(skipped=newer)


def select_for_run(
    folder: ExternalDirectory, entries: Sequence[DirectoryEntry], claim: RunMarker
) -> CheckpointSelection:
    """Chooses among this run's checkpoints, and none that is newer than the pointer's."""
    own = [entry for entry in entries if is_from_run(entry, claim)]
    if folder.layout.pointer is None:
        return select_newest(folder, own, claim.content)
    candidates = [entry for entry in own if not entry.is_pointer]
    committed = [folder.read_pointer()] if any(entry.is_pointer for entry in own) else []
    committed += [Path(claim.last_checkpoint.path).name] if claim.last_checkpoint else []
    for name in committed:
        for at, entry in enumerate(candidates):
            if (
                entry.name == name
                and folder.validate(entry).defect is not CheckpointDefect.NOT_A_CHECKPOINT
            ):
                return select_newest(folder, candidates[at:])
    # Nothing is committed. DeepSpeed's files show whether a save is complete. Megatron's do not,
    # so its newest cannot be trusted.
    if folder.layout.framework is Framework.MEGATRON and claim.last_checkpoint is None:
        candidates = candidates[1:]
    return select_newest(folder, candidates)


def is_from_run(entry: DirectoryEntry, claim: RunMarker) -> bool:
    """Returns whether the entry was written since the run's first start."""
    return claim.initial_mtimes_ns.get(entry.name) not in (entry.saved_at_ns, entry.changed_at_ns)
