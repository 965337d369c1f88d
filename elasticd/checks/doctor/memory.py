"""Checks the memory for snapshots, and the shared memory for NCCL and data loaders."""

import contextlib
from collections.abc import Iterator

import psutil

from elasticd.agent.host_memory import read_memory
from elasticd.agent.snapshots.memory_budget import OOM_GROUP_NOTICE, format_bytes, free_bytes
from elasticd.checks.doctor.base import LOW_FREE_BYTES, CheckContext, CheckResult

_SNAPSHOT_COPIES = 6  # the memory that snapshots and replicas need, in multiples of the state


def check_memory(context: CheckContext) -> Iterator[CheckResult]:
    memory = read_memory(context.spec.sysfs)
    free = free_bytes(memory)
    text = (
        f"{format_bytes(free)} are available for snapshots, enough for a state of "
        f"{format_bytes(free / _SNAPSHOT_COPIES)}"
    )
    if any(limit.is_cgroup for limit in memory.limits):
        text += f", within a cgroup's limit of {format_bytes(memory.total_bytes)}"
    if free < LOW_FREE_BYTES:
        yield CheckResult.warning(text, "free some memory, or raise the cgroup's limit")
    else:
        yield CheckResult.ok(text)
    if memory.is_oom_group:
        fix = "leave room in the memory limit for the job's peak, or lower {snapshot_memory}"
        yield CheckResult.warning(OOM_GROUP_NOTICE, fix.format_map(context.names))
    with contextlib.suppress(OSError):
        if (shared := psutil.disk_usage("/dev/shm").free) < LOW_FREE_BYTES:
            text = (
                f"/dev/shm has only {format_bytes(shared)} free, and NCCL and data loaders use it"
            )
            fix = "in a container, use --shm-size or --ipc=host"
            if "KUBERNETES_SERVICE_HOST" in context.spec.env:
                fix = "mount an emptyDir volume with `medium: Memory` at /dev/shm"
            yield CheckResult.warning(text, fix)
