"""Loads the newest step that is complete and verified on all ranks, from the nearest tier."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elasticd.agent.snapshots import messages
from elasticd.trainer.checkpoint import folder, sources
from elasticd.trainer.checkpoint.desk import Desk
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.reader import Reader
from elasticd.trainer.checkpoint.stateful import State

log = logging.getLogger("elasticd")

Location = dict[str, Any] | Path  # a snapshot, as in `messages.Found`, or a checkpoint's folder


@dataclass(frozen=True)
class Restored:
    step: int
    tier: str  # the farthest that any rank read
    location: Location


class Restorer:
    """Every rank makes the same calls, with the same arguments."""

    def __init__(
        self, state: State, ranks: Ranks, desk: Desk | None, generators: bool = True
    ) -> None:
        self._state = state
        self._ranks = ranks
        self._desk = desk
        self._generators = generators
        self.damaged: dict[tuple[int, Path], str] = {}  # the checkpoints passed over, and why

    def restore(
        self, snapshots: Sequence[dict[str, Any]], folders: Sequence[tuple[int, Path]]
    ) -> Restored | None:
        """`folders` has each checkpoint with its step. Returns None if nothing there is good."""
        candidates: list[tuple[int, Location]] = [(one["key"]["step"], one) for one in snapshots]
        for step, location in sorted([*candidates, *folders], key=lambda one: -one[0]):
            if isinstance(location, Path) and not self._verify(step, location):
                continue
            try:
                return Restored(step, self._load(step, location), location)
            except Damaged as damage:
                self._warn("snapshot_damaged", f"passed over the snapshot of step {step}: {damage}")
        return None

    def restore_from(self, restored: Restored) -> bool:
        """Loads from where another state was just restored. Returns False if this is not there."""
        step, location = restored.step, restored.location

        def has_state() -> bool:
            with self._open(step, location) as source:
                return not self._state.objects.keys().isdisjoint(source.small_state(0)["skeleton"])

        if not self._ranks.on_first(has_state):
            return False
        self._load(step, location)  # if it is damaged, a restart finds an older step for all
        return True

    def problems(self) -> str:
        return "; ".join(f"step {step}: {why}" for (step, _), why in list(self.damaged.items())[:5])

    def warn_of_damage(self) -> None:
        for (step, _), problem in self.damaged.items():
            text = f"passed over the checkpoint of step {step}: {problem}"
            self._warn("checkpoint_damaged", text)

    def _verify(self, step: int, path: Path) -> bool:
        ranks = self._ranks

        def verify() -> str:
            try:
                folder.verify(path, folder.read_seal(path, step), ranks.rank, ranks.size)
            except Damaged as damage:
                return str(damage)
            return ""

        if problem := next(filter(None, ranks.on_each(verify)), None):
            self.damaged[step, path] = problem
        return not problem

    def _load(self, step: int, location: Location) -> str:
        """Returns the farthest tier. Raises `Damaged` on all ranks before it changes anything."""
        ranks, readers = self._ranks, []
        with contextlib.ExitStack() as stack:

            def prepare() -> tuple[str, str]:
                with _folder_errors(location):
                    source = stack.enter_context(self._open(step, location))
                    try:
                        readers.append(Reader(source, self._state, ranks.rank, ranks.size))
                    except Damaged as damage:
                        return source.tier, str(damage)
                return source.tier, ""

            def load() -> None:
                with _folder_errors(location):
                    readers.pop().load(generators=self._generators, gather=ranks.gather)

            tiers, problems = zip(*ranks.on_each(prepare), strict=True)
            if problem := next(filter(None, problems), None):
                raise Damaged(problem)
            ranks.on_each(load)
        return str(max(tiers, key=sources.TIERS.index))

    @contextlib.contextmanager
    def _open(self, step: int, location: Location) -> Iterator[sources.Source]:
        if isinstance(location, Path):
            yield sources.Folder(location, folder.read_seal(location, step))
            return
        desk = self._desk
        assert desk is not None
        with contextlib.closing(
            sources.Memory(location, desk.node, desk.fetch, desk.tell)
        ) as source:
            yield source

    def _warn(self, kind: str, text: str) -> None:
        if self._ranks.rank == 0 and self._desk:
            self._desk.tell(messages.Trouble(kind, text))
        elif self._ranks.rank == 0:
            log.warning("%s", text)


@contextlib.contextmanager
def _folder_errors(location: Location) -> Iterator[None]:
    """Makes all ranks raise if a verified checkpoint is deleted while one of them reads it."""
    try:
        yield
    except (FileNotFoundError, Damaged) as error:
        if not isinstance(location, Path):
            raise
        raise CheckpointError(f"{location} changed while it was being read ({error})") from None
