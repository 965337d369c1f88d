"""Checks the memory for snapshots, and the shared memory for NCCL and data loaders."""

import contextlib
from collections.abc import Iterator

import psutil

from elasticd.agent.snapshots.memory_budget import format_bytes, free_bytes
from elasticd.checks.doctor.base import LOW_FREE_BYTES, CheckContext, CheckResult

_SNAPSHOT_COPIES = 6  # the memory that snapshots and replicas need, in multiples of the state


def check_memory(context: CheckContext) -> Iterator[CheckResult]:
    free = free_bytes(context.spec.sysfs)
    text = (
        f"{format_bytes(free)} are available for snapshots, enough for a state of "
        f"{format_bytes(free / _SNAPSHOT_COPIES)}"
    )
    if free < LOW_FREE_BYTES:
        yield CheckResult.warning(text, "free some memory, or raise the cgroup's limit")
    else:
        yield CheckResult.ok(text)
    with contextlib.suppress(OSError):
        if (shared := psutil.disk_usage("/dev/shm").free) < LOW_FREE_BYTES:
            text = (
                f"/dev/shm has only {format_bytes(shared)} free, and NCCL and data loaders use it"
            )
            yield CheckResult.warning(text, "in a container, use --shm-size or --ipc=host")
