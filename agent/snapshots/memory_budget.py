"""Decides how many snapshot buffers each rank gets, from the memory that is available."""

from dataclasses import dataclass

from elasticd.agent.host_memory import MemoryReading

_RESERVED_FRACTION = 0.1  # of the host's memory or the cgroup's limit, for the job to grow into
_OOM_GROUP_RESERVED_FRACTION = 0.25
# An external trainer's snapshots are on by default, and it needs memory for its own saves too.
EXTERNAL_SHARE = 0.5
_QUEUE_BYTES = 256 << 20  # on each node, for snapshots that wait to be saved
# For the newest complete snapshot, the next one, and one that is being saved.
_RANK_BUFFERS = 3
_REPLICA_BUFFERS = 2  # one replica stays complete while the next arrives

OOM_GROUP_NOTICE = (
    "memory.oom.group is set, so a worker that runs out of memory would end this agent and lose "
    f"its snapshots too. Snapshots therefore leave {_OOM_GROUP_RESERVED_FRACTION:.0%} of the "
    f"memory free instead of {_RESERVED_FRACTION:.0%}"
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
            "raise the job's memory limit or --snapshot-memory"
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


def free_bytes(memory: MemoryReading) -> int:
    """Returns the least memory that the host or a cgroup has available, less a reserve."""
    reserved = _OOM_GROUP_RESERVED_FRACTION if memory.is_oom_group else _RESERVED_FRACTION
    amounts = (limit.available_bytes - reserved * limit.total_bytes for limit in memory.limits)
    return max(0, int(min(amounts)))


def format_bytes(size: float) -> str:
    unit = min(3, max(1, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**unit:.1f} {' KMG'[unit]}iB"
