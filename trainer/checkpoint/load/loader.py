"""Loads the newest step that is complete and verified on all ranks, from the nearest tier."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.load import sources
from elasticd.trainer.checkpoint.load.planner import LoadPlanner
from elasticd.trainer.checkpoint.snapshot_client import SnapshotClient
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.storage import disk_format
from elasticd.trainer.collectives import Collectives

log = logging.getLogger("elasticd")

RestoreLocation = (
    dict[str, Any] | Path
)  # a snapshot, as in `messages.Found`, or a checkpoint's folder


@dataclass(frozen=True)
class RestoreResult:
    step: int
    tier: str  # the farthest that any rank read
    location: RestoreLocation


class CheckpointLoader:
    """Every rank makes the same calls, with the same arguments."""

    def __init__(
        self,
        state: StatefulObjects,
        ranks: Collectives,
        snapshot_client: SnapshotClient | None,
        restore_rng: bool = True,
    ) -> None:
        self._state = state
        self._collectives = ranks
        self._snapshot_client = snapshot_client
        self._restore_rng = restore_rng
        self.corrupt: dict[tuple[int, Path], str] = {}  # the checkpoints passed over, and why

    def restore(
        self, snapshots: Sequence[dict[str, Any]], folders: Sequence[tuple[int, Path]]
    ) -> RestoreResult | None:
        """`folders` has each checkpoint with its step. Returns None if nothing there is good."""
        candidates: list[tuple[int, RestoreLocation]] = [
            (one["key"]["step"], one) for one in snapshots
        ]
        for step, location in sorted([*candidates, *folders], key=lambda one: -one[0]):
            if isinstance(location, Path) and not self._verify(step, location):
                continue
            try:
                return RestoreResult(step, self._load(step, location), location)
            except CorruptCheckpoint as damage:
                self._warn("snapshot_damaged", f"passed over the snapshot of step {step}: {damage}")
        return None

    def restore_from(self, restored: RestoreResult) -> bool:
        """Loads from where another state was just restored. Returns False if this is not there."""
        step, location = restored.step, restored.location

        def has_state() -> bool:
            with self._open_source(step, location) as source:
                return not self._state.objects.keys().isdisjoint(source.small_state(0)["skeleton"])

        if not self._collectives.run_on_rank0(has_state):
            return False
        self._load(step, location)  # if it is damaged, a restart finds an older step for all
        return True

    def describe_corrupt(self) -> str:
        return "; ".join(f"step {step}: {why}" for (step, _), why in list(self.corrupt.items())[:5])

    def warn_about_corrupt(self) -> None:
        for (step, _), problem in self.corrupt.items():
            text = f"passed over the checkpoint of step {step}: {problem}"
            self._warn("checkpoint_damaged", text)

    def _verify(self, step: int, path: Path) -> bool:
        ranks = self._collectives

        def verify() -> str:
            try:
                disk_format.verify_files(
                    path, disk_format.read_manifest(path, step), ranks.rank, ranks.world_size
                )
            except CorruptCheckpoint as damage:
                return str(damage)
            return ""

        if problem := next(filter(None, ranks.run_on_all(verify)), None):
            self.corrupt[step, path] = problem
        return not problem

    def _load(self, step: int, location: RestoreLocation) -> str:
        """Returns the farthest tier. Raises `Damaged` on all ranks before it changes anything."""
        ranks, readers = self._collectives, []
        with contextlib.ExitStack() as stack:

            def prepare() -> tuple[str, str]:
                with _translate_disk_errors(location):
                    source = stack.enter_context(self._open_source(step, location))
                    try:
                        readers.append(
                            LoadPlanner(source, self._state, ranks.rank, ranks.world_size)
                        )
                    except CorruptCheckpoint as damage:
                        return source.tier, str(damage)
                return source.tier, ""

            def load() -> None:
                with _translate_disk_errors(location):
                    readers.pop().load(restore_rng=self._restore_rng, all_gather=ranks.all_gather)

            tiers, problems = zip(*ranks.run_on_all(prepare), strict=True)
            if problem := next(filter(None, problems), None):
                raise CorruptCheckpoint(problem)
            ranks.run_on_all(load)
        return str(max(tiers, key=sources.TIERS.index))

    @contextlib.contextmanager
    def _open_source(self, step: int, location: RestoreLocation) -> Iterator[sources.LoadSource]:
        if isinstance(location, Path):
            yield sources.DiskSource(location, disk_format.read_manifest(location, step))
            return
        desk = self._snapshot_client
        assert desk is not None
        with contextlib.closing(
            sources.SnapshotSource(location, desk.node, desk.fetch_shard, desk.send)
        ) as source:
            yield source

    def _warn(self, kind: str, text: str) -> None:
        if self._collectives.rank == 0 and self._snapshot_client:
            self._snapshot_client.send(snapshot_messages.ReportFinding(kind, text))
        elif self._collectives.rank == 0:
            log.warning("%s", text)


@contextlib.contextmanager
def _translate_disk_errors(location: RestoreLocation) -> Iterator[None]:
    """Makes all ranks raise if a verified checkpoint is deleted while one of them reads it."""
    try:
        yield
    except (FileNotFoundError, CorruptCheckpoint) as error:
        if not isinstance(location, Path):
            raise
        raise CheckpointError(f"{location} changed while it was being read ({error})") from None
