"""Decides how many snapshot buffers each rank gets, from the memory that is available."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

_RESERVED_FRACTION = 0.1  # of the host's memory or the cgroup's limit, for the job to grow into
_QUEUE_BYTES = 256 << 20  # on each node, for snapshots that wait to be saved
# For the newest complete snapshot, the next one, and one that is being saved.
_RANK_BUFFERS = 3
_REPLICA_BUFFERS = 2  # one replica stays complete while the next arrives


class _CgroupFiles(NamedTuple):
    controller: str
    limit: str
    usage: str
    cache_stat: str  # the key in memory.stat for the usage that the kernel can reclaim


_CGROUP_VERSIONS = (
    _CgroupFiles("", "memory.max", "memory.current", "inactive_file"),
    _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class MemoryBudget:
    """The snapshot memory of one rank."""

    buffers_per_rank: int  # 0 if not even one fits, in which case a file is used
    can_replicate: bool
    buffers_needed: int  # for all tiers to work, including the replicas of a peer

    @property
    def buffer_count(self) -> int:
        """The number of buffers to allocate, in memory or as a file."""
        return max(1, self.buffers_per_rank)

    @property
    def is_disk_only(self) -> bool:
        """Whether there are too few buffers to keep one snapshot while the next is taken."""
        return self.buffers_per_rank < 2

    def describe_shortage(self, node_snapshot_bytes: int, usable_bytes: int) -> str:
        if self.is_disk_only:
            effect = "memory snapshots are off, so a restart resumes from disk"
        else:
            effect = "snapshot replication is off"
        return (
            f"{effect}: snapshots need {self.buffers_needed} x {format_bytes(node_snapshot_bytes)} "
            f"of host memory, and {format_bytes(usable_bytes)} is available. Free some memory, or "
            "raise --snapshot-memory"
        )


def compute_budget(
    usable: int, size: int, workers: int, has_peers: bool, keep: int
) -> MemoryBudget:
    """Divides `usable` bytes among `workers` ranks whose shards take `size` bytes each.

    With fewer buffers than a rank could use, it skips snapshots during a save or a replication.
    """
    fitting = usable // workers // size
    can_replicate = has_peers and fitting >= _RANK_BUFFERS + _REPLICA_BUFFERS
    wanted = _RANK_BUFFERS + min(keep, _QUEUE_BYTES // workers // size)
    if can_replicate:
        wanted += 1  # for the newest snapshot that a peer has too
        fitting -= _REPLICA_BUFFERS
    return MemoryBudget(
        buffers_per_rank=min(wanted, fitting),
        can_replicate=can_replicate,
        buffers_needed=_RANK_BUFFERS + (_REPLICA_BUFFERS if has_peers else 0),
    )


def free_bytes(sysfs: Path, cgroups: Path = Path("/proc/self/cgroup")) -> int:
    """Returns the least free memory among the host and this process's cgroups, less a reserve."""
    host = psutil.virtual_memory()
    free_amounts = [host.available - _RESERVED_FRACTION * host.total]
    for directory, names in _memory_cgroups(sysfs, cgroups):
        # A cgroup without a limit has "max" there, which raises ValueError.
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int((directory / names.limit).read_text())
            stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            used = int((directory / names.usage).read_text()) - int(stats[names.cache_stat])
            free_amounts.append((1 - _RESERVED_FRACTION) * limit - used)
    return max(0, int(min(free_amounts)))


def format_bytes(size: float) -> str:
    unit = min(3, max(1, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"


def _memory_cgroups(sysfs: Path, cgroups: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yields the directory of this process's memory cgroup and of each ancestor, in v2 and v1."""
    for line in cgroups.read_text().splitlines() if cgroups.exists() else []:
        _, controllers, path = line.split(":", 2)
        for names in _CGROUP_VERSIONS:
            if names.controller in controllers.split(","):
                root = sysfs / "fs" / "cgroup" / names.controller
                for group in (Path(path), *Path(path).parents):
                    yield root / group.relative_to("/"), names
