"""Where a restore can read from: a folder on disk, or snapshots in the nodes' memory."""

import functools
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.snapshots import checksums
from elasticd.trainer.checkpoint.errors import CorruptCheckpoint
from elasticd.trainer.checkpoint.snapshot_format import (
    ByteRange,
    ByteSpan,
    SnapshotReader,
    TensorChunk,
)
from elasticd.trainer.checkpoint.state import leaf_codec
from elasticd.trainer.checkpoint.storage import disk_format as files

TIERS = ("memory", "peer", "disk")  # the nearest first
_RETRY_DELAYS_S = (0.2, 1.0, 3.0)


class ShardUnavailable(OSError):
    """A snapshot's part cannot be read now, but may be intact. An older step must not replace it.

    After a restart the nodes are asked again, and a part that is really gone is no longer offered.
    """


class LoadSource(Protocol):
    """Its parts are numbered by the ranks that made them."""

    name: str
    tier: str  # the farthest that it has read
    world_size: int

    def is_local(self, rank: int) -> bool: ...

    def chunks(self, rank: int) -> list[TensorChunk]: ...

    def small_state(self, rank: int) -> Any: ...

    def verify(self, rank: int, ranges: Sequence[ByteRange]) -> None:
        """Makes sure that these can be read. Raises `Damaged` or `Unavailable`."""

    def tensor(self, rank: int, chunk: TensorChunk) -> torch.Tensor: ...


class DiskSource:
    """It has been verified as a whole."""

    tier = "disk"

    def __init__(self, path: Path, seal: files.CheckpointManifest) -> None:
        self.name, self.world_size = str(path), seal.world_size
        self._path = path
        self._index = functools.cache(self._read_index)

    def is_local(self, rank: int) -> bool:
        return True

    def chunks(self, rank: int) -> list[TensorChunk]:
        return self._index(rank).chunks

    def small_state(self, rank: int) -> Any:
        return self._load(rank, self._index(rank).small_state)

    def verify(self, rank: int, ranges: Sequence[ByteRange]) -> None:
        pass

    def tensor(self, rank: int, chunk: TensorChunk) -> torch.Tensor:
        tensor: torch.Tensor = self._load(rank, chunk.span)
        return tensor

    def _read_index(self, rank: int) -> files.RankIndex:
        return msgspec.convert(
            json.loads((self._path / files.index_file_name(rank)).read_bytes()), files.RankIndex
        )

    def _load(self, rank: int, span: ByteSpan) -> Any:
        with (self._path / files.data_file_name(rank)).open("rb") as file:
            file.seek(span.start)
            return leaf_codec.torch_loads(file.read(span.length))


class SnapshotSource:
    """Takes each part from this node if it can. If a copy fails, it goes on to the next."""

    def __init__(
        self,
        found: dict[str, Any],
        node: str,
        fetch: Callable[[snapshot_messages.FetchShard, int | None], int | None],
        on_damage: Callable[[snapshot_messages.ReportCorruption], None],
    ) -> None:
        """`fetch` returns the slot of a part that is on this node, and raises OSError."""
        self._key = found["key"]
        self.name = f"the snapshot of step {self._key['step']}"
        self.tier, self.world_size = "memory", self._key["world_size"]
        self._node = node
        self._fetch = fetch
        self._on_corruption = on_damage
        self._holders: dict[int, list[tuple[str, int]]] = {}  # by rank: node and size
        for holder, sizes in sorted(found["sizes"].items(), key=lambda item: item[0] != node):
            for rank, size in sizes.items():
                self._holders.setdefault(int(rank), []).append((holder, size))
        self._readers: dict[int, SnapshotReader] = {}
        self._fds: dict[int, int] = {}  # each part's file descriptor

    def is_local(self, rank: int) -> bool:
        return any(holder == self._node for holder, _ in self._holders[rank])

    def chunks(self, rank: int) -> list[TensorChunk]:
        return self._verified_shard(rank).manifest.chunks

    def small_state(self, rank: int) -> Any:
        span = self._verified_shard(rank).manifest.small_state
        return leaf_codec.torch_loads(
            self._verified_shard(rank, [(span.start, span.length)]).read(span)
        )

    def verify(self, rank: int, ranges: Sequence[ByteRange]) -> None:
        self._verified_shard(rank, ranges)

    def tensor(self, rank: int, chunk: TensorChunk) -> torch.Tensor:
        return self._readers[rank].tensor(chunk)

    def close(self) -> None:
        # Unmapping takes a fifth as long as the whole restore, and training need not wait for it.
        parts, self._readers = self._readers, {}
        threading.Timer(0.05, parts.clear).start()
        while self._fds:
            os.close(self._fds.popitem()[1])

    def _verified_shard(self, rank: int, ranges: Sequence[ByteRange] = ()) -> SnapshotReader:
        """Returns a copy in which `ranges` are verified. Only a damaged copy is given up."""
        problem = "no node has it"
        for delay_s in (0, *_RETRY_DELAYS_S):
            if delay_s:
                time.sleep(delay_s)
            holders = self._holders[rank]
            for holder, size in list(holders):
                try:
                    return self._verify_copy(rank, holder, size, ranges)
                except CorruptCheckpoint as damage:
                    problem = f"on {holder}, {damage}"
                    self._on_corruption(snapshot_messages.ReportCorruption(self._key, rank, holder))
                    holders.remove((holder, size))
                except OSError as error:
                    problem = f"on {holder}, {error}"
                    holders.remove((holder, size))
                    holders.append((holder, size))
                self._readers.pop(rank, None)
                if rank in self._fds:
                    os.close(self._fds.pop(rank))
            if not holders:
                raise CorruptCheckpoint(f"rank {rank}'s part is no good: {problem}")
        raise ShardUnavailable(f"cannot fetch rank {rank}'s part of {self.name}: {problem}")

    def _verify_copy(
        self, rank: int, holder: str, size: int, ranges: Sequence[ByteRange]
    ) -> SnapshotReader:
        if rank in self._readers:
            self._readers[rank].verify(ranges)
        else:
            part = self._open_copy(rank, holder, size)
            label, key = part.manifest.header, self._key
            found = (label.generation, label.step, label.rank, label.world_size)
            if found != (key["generation"], key["step"], rank, key["world_size"]):
                raise CorruptCheckpoint(
                    f"it holds step {label.step} of generation {label.generation}, from rank "
                    f"{label.rank} of {label.world_size}"
                )
            part.verify(ranges)
            self._readers[rank] = part
        return self._readers[rank]

    def _open_copy(self, rank: int, holder: str, size: int) -> SnapshotReader:
        def fetch(ranges: list[ByteRange], into: int | None) -> int | None:
            return self._fetch(
                snapshot_messages.FetchShard(self._key, rank, holder, [*map(list, ranges)]), into
            )

        if holder == self._node and (slot := fetch([], None)) is not None:
            self._fds[rank] = slot
            return SnapshotReader(slot, size)
        self.tier = "peer"
        self._fds[rank] = file = os.memfd_create("elasticd-restore")
        os.ftruncate(file, checksums.size_with_checksums(size))  # only what is fetched takes memory
        return SnapshotReader(file, size, lambda ranges: fetch(ranges, file))
