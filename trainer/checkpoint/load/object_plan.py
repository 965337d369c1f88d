"""The plan for restoring one object, and the error that takes its place if there can be none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from elasticd.trainer.checkpoint.errors import ReplicaMismatchError
from elasticd.trainer.checkpoint.load.resharding import RankMismatchError
from elasticd.trainer.checkpoint.load.saved_state import ChunkSlice
from elasticd.trainer.checkpoint.load.subclass_builder import ShardingChangedError
from elasticd.trainer.checkpoint.state import tree

_GENERIC_FIX = "Undo the change to the script, or use another checkpoint directory"

AllGather = Callable[[Any], list[Any]]
_Copy = tuple[ChunkSlice, torch.Tensor]  # saved data, and the tensor or view that receives it


@dataclass
class ObjectLoadPlan:
    """How to restore one object."""

    name: str
    state: Any = None  # the state dict to load, once `copies` have filled its tensors
    error: str = ""  # why the object cannot be restored, and the fix
    copies: list[_Copy] = field(default_factory=list)
    # These targets are already in `copies` under another key, so they are compared, not written.
    tied_weights: list[_Copy] = field(default_factory=list)
    target_ids: set[int] = field(default_factory=set)  # ids of the tensors that `copies` fill
    is_resharded: bool = False
    subclass_paths: set[tree.KeyPath] = field(default_factory=set)  # of the tensors to rebuild
    # At another world size: the entries that this rank restores, and the saved entries that it
    # has compared between ranks. resharding.py defines entries.
    restored_entries: set[str] = field(default_factory=set)
    compared_entries: set[str] = field(default_factory=set)

    def is_in_subclass(self, path: tree.KeyPath) -> bool:
        paths = self.subclass_paths
        return bool(paths) and any(path[:length] in paths for length in range(len(path)))


def sync_errors(plans: list[ObjectLoadPlan], all_gather: AllGather) -> None:
    """Gives each plan the same error on all ranks.

    An object fails if it has failed on any rank, or if no rank restores one of its entries.
    """
    own_report = {
        plan.name: (plan.error, sorted(plan.compared_entries - plan.restored_entries))
        for plan in plans
    }
    errors: dict[str, str] = {}
    # Pairs of an object and an entry that the rank that compared it does not restore.
    unrestored: set[tuple[str, str]] = set()
    for report in all_gather(own_report):
        for name, (error, entries) in report.items():
            if error:
                errors.setdefault(name, error)
            unrestored.update((name, entry) for entry in entries)
    if candidates := sorted(unrestored):
        restored = {(p.name, entry) for p in plans for entry in p.restored_entries}
        answers_by_rank = all_gather([candidate in restored for candidate in candidates])
        for index, (name, entry) in enumerate(candidates):
            if not any(answers[index] for answers in answers_by_rank):
                errors.setdefault(name, f"the model lacks {entry}. {_GENERIC_FIX}")
    for plan in plans:
        plan.error = errors.get(plan.name, "")


def message_with_fix(error: Exception) -> str:
    if isinstance(error, RankMismatchError | ReplicaMismatchError | ShardingChangedError):
        return str(error)  # these name their own fix
    cause = f"the saved state has no entry {error}" if isinstance(error, KeyError) else error
    return f"{cause}. {_GENERIC_FIX}"
