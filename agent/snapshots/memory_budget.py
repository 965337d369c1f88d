"""How much memory snapshots may take, and how it is shared out."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

_RESERVED_FRACTION = 0.1  # of the host's memory or the cgroup's limit, for the job to grow into
_QUEUE_BYTES = 256 << 20  # on a node, for checkpoints that wait their turn
_REPLICA_BUFFERS = 2  # one is whole while the next arrives
# The limit, the usage, and the part of that which is only cache, in cgroups v2 and v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class MemoryBudget:
    """One rank's."""

    buffers_per_rank: int  # 0: not even one fits, so a file has to stand in
    can_replicate: bool
    buffers_needed: int  # slots and replicas together, for all tiers to work


def compute_budget(
    usable: int, size: int, workers: int, has_peers: bool, keep: int
) -> MemoryBudget:
    """The slots hold the newest whole step, the next, one that is being saved, and one that a
    peer has too. With fewer, snapshots are skipped while a save or a copy is under way."""
    fit = usable // workers // size
    replicates = has_peers and fit >= 3 + _REPLICA_BUFFERS
    queue = min(keep, _QUEUE_BYTES // workers // size)
    slots = min(3 + replicates + queue, fit - replicates * _REPLICA_BUFFERS)
    return MemoryBudget(slots, replicates, 3 + has_peers * _REPLICA_BUFFERS)


def free_bytes(sysfs: Path, cgroups: Path = Path("/proc/self/cgroup")) -> int:
    """The least that the host, or any cgroup above this process, has left."""
    host = psutil.virtual_memory()
    rooms = [host.available - _RESERVED_FRACTION * host.total]
    lines = cgroups.read_text().splitlines() if cgroups.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for controller, limit_name, usage_name, cache_name in _CGROUP_FILES:
            if controller in controllers.split(","):
                for group in (Path(path), *Path(path).parents):
                    folder = sysfs / "fs" / "cgroup" / controller / group.relative_to("/")
                    with contextlib.suppress(OSError, ValueError, KeyError):  # also for "max"
                        limit = int((folder / limit_name).read_text())
                        stat = dict(
                            map(str.split, (folder / "memory.stat").read_text().splitlines())
                        )
                        used = int((folder / usage_name).read_text()) - int(stat[cache_name])
                        rooms.append((1 - _RESERVED_FRACTION) * limit - used)
    return max(0, int(min(rooms)))


def format_bytes(size: float) -> str:
    unit = min(3, max(1, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"
