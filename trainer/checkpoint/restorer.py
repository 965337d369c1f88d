"""Loads the newest step that is whole and verified on all ranks, from the nearest tier."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elasticd.agent.snapshots import messages
from elasticd.trainer.checkpoint import folder, shelf, sources
from elasticd.trainer.checkpoint.desk import Desk
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.reader import Reader
from elasticd.trainer.checkpoint.stateful import State

log = logging.getLogger("elasticd")


@dataclass(frozen=True)
class Restored:
    step: int
    tier: str  # the farthest that any rank read


class Restorer:
    """Every rank makes the same calls, with the same arguments."""

    def __init__(self, state: State, ranks: Ranks, desk: Desk | None) -> None:
        self._state = state
        self._ranks = ranks
        self._desk = desk
        self.damaged: dict[int, str] = {}  # the checkpoints that were passed over, and why

    def restore(
        self, snapshots: list[dict[str, Any]], directory: Path, steps: list[int]
    ) -> Restored | None:
        in_memory = [(found["key"]["step"], found) for found in snapshots]
        on_disk = [(step, None) for step in steps]
        for step, found in sorted([*in_memory, *on_disk], key=lambda one: -one[0]):
            tier = self._from_memory(found) if found else self._from_disk(directory, step)
            if tier:
                return Restored(step, tier)
        return None

    def _from_memory(self, found: dict[str, Any]) -> str | None:
        desk, readers = self._desk, []
        assert desk is not None
        with contextlib.closing(sources.Memory(found, desk.node, desk.fetch, desk.tell)) as source:

            def prepare() -> tuple[str, str]:
                try:
                    readers.append(Reader(source, self._state, self._ranks.rank, self._ranks.size))
                except Damaged as damage:
                    return source.tier, str(damage)
                return source.tier, ""

            tiers, problems = zip(*self._ranks.on_each(prepare), strict=True)
            if problem := next(filter(None, problems), None):
                self._warn("snapshot_damaged", f"passed over {source.name}: {problem}")
                return None
            self._ranks.on_each(readers.pop().load)
        return str(max(tiers, key=sources.TIERS.index))

    def _from_disk(self, directory: Path, step: int) -> str | None:
        path, ranks = shelf.step_folder(directory, step), self._ranks

        def verify() -> str:
            try:
                folder.verify(path, folder.read_seal(path, step), ranks.rank, ranks.size)
            except Damaged as damage:
                return str(damage)
            return ""

        def load() -> None:
            source = sources.Folder(path, folder.read_seal(path, step))
            Reader(source, self._state, ranks.rank, ranks.size).load()

        if problem := next(filter(None, ranks.on_each(verify)), None):
            self.damaged[step] = problem
            return None
        ranks.on_each(load)
        return sources.Folder.tier

    def refuse_a_fresh_start(self, directory: Path) -> None:
        found = "; ".join(f"step {step}: {why}" for step, why in list(self.damaged.items())[:5])
        raise CheckpointError(
            f"no checkpoint in {directory} is good ({found}). Put a good one back, or move them "
            "away to start from step 0"
        )

    def set_aside(self, staging: Path) -> None:
        """Or retention would count them, and delete good ones in their favour."""
        for step, problem in self.damaged.items():
            self._warn(
                "checkpoint_damaged", f"passed over the checkpoint of step {step}: {problem}"
            )
            if (shelf.step_folder(staging.parent, step) / folder.SEAL).exists():
                shelf.set_aside(staging, step)

    def _warn(self, kind: str, text: str) -> None:
        if self._ranks.rank == 0 and self._desk:
            self._desk.tell(messages.Trouble(kind, text))
        elif self._ranks.rank == 0:
            log.warning("%s", text)
