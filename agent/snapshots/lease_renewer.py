"""Holds the lease on the job's checkpoint directory while this agent leads the job."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path

from elasticd.agent import lease
from elasticd.agent.aio import run_in_thread, wait_for_event
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.snapshots.buffer_pool import IO_TIMEOUT_S

_RELEASE_TIMEOUT_S = 2.0


class LeaseRenewer:
    def __init__(self, client: RendezvousClient) -> None:
        self._client = client
        self._staging_dir: Path | None = None
        self._staging_changed = asyncio.Event()

    def set_staging_dir(self, staging_dir: str | None) -> None:
        if staging_dir and Path(staging_dir) != self._staging_dir:
            self._staging_dir = Path(staging_dir)
            self._staging_changed.set()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._staging_changed, timeout_s=lease.RENEW_INTERVAL_S)
            self._staging_changed.clear()
            if self._staging_dir and self._is_leader:
                # A failing file system also fails the saves, which report it.
                with contextlib.suppress(OSError):
                    await run_in_thread(
                        partial(lease.renew, self._staging_dir), IO_TIMEOUT_S, "renewing a lease"
                    )

    async def release(self) -> None:
        """Releases the lease, so that the next job on another host need not wait for expiry."""
        cluster = self._client.cluster_state
        has_job_ended = bool(cluster and cluster.job.result and self._is_leader)
        release = lease.release_all if has_job_ended else lease.release
        if self._staging_dir:
            with contextlib.suppress(OSError):
                await run_in_thread(
                    partial(release, self._staging_dir), _RELEASE_TIMEOUT_S, "releasing a lease"
                )

    @property
    def _is_leader(self) -> bool:
        cluster = self._client.cluster_state
        return cluster is not None and cluster.leader == self._client.me
