"""Holds the lease on the job's checkpoint directory while this agent leads the job."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path

from elasticd.agent.cluster.client import Client
from elasticd.agent.offload import happens, in_thread
from elasticd.agent.snapshots import lease
from elasticd.agent.snapshots.vault import SLOW_S

_RELEASE_S = 2.0


class LeaseRenewer:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._staging: Path | None = None
        self._has_changed = asyncio.Event()

    def follow(self, staging: str | None) -> None:
        if staging and Path(staging) != self._staging:
            self._staging = Path(staging)
            self._has_changed.set()

    async def run(self) -> None:
        while True:
            await happens(self._has_changed, within_s=lease.RENEW_S)
            self._has_changed.clear()
            if self._staging and self._is_leader:
                # Trouble with the file system shows in the saves, which report it.
                with contextlib.suppress(OSError):
                    await in_thread(partial(lease.renew, self._staging), SLOW_S, "renewing a lease")

    async def release(self) -> None:
        """Spares the next job on another host the wait for the leases to expire."""
        record = self._client.node.record
        has_job_ended = bool(record and record.job.verdict and self._is_leader)
        release = lease.release_all if has_job_ended else lease.release
        if self._staging:
            with contextlib.suppress(OSError):
                await in_thread(partial(release, self._staging), _RELEASE_S, "releasing a lease")

    @property
    def _is_leader(self) -> bool:
        record = self._client.node.record
        return record is not None and record.leader == self._client.me
