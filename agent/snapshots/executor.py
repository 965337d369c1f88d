"""This node's share in the leader's orders to copy a snapshot to a peer, or to write it to disk."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from elasticd.agent.core.checkpointing.placement import choose_replica_peer
from elasticd.agent.core.model.snapshots import ReplicateRequest, RequestResult, SaveRequest
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.runtime.ipc.snapshot_messages import ShardWritten
from elasticd.agent.snapshots.buffer_pool import Buffer, BufferPool, SnapshotShard
from elasticd.agent.snapshots.transfer import SnapshotTransfer
from elasticd.agent.snapshots.writer_client import WriterClient

_SLOW_SAVE_S = 60.0


class PlanExecutor:
    def __init__(
        self,
        client: RendezvousClient,
        vault: BufferPool,
        courier: SnapshotTransfer,
        writer: WriterClient,
        rate: int,
        warn: Callable[[str, str], None],
    ) -> None:
        self._client = client
        self._buffer_pool = vault
        self._transfer = courier
        self._writer = writer
        self._replica_rate = rate
        self._warn = warn
        self._slow_save_s = _SLOW_SAVE_S

    async def replicate(self, order: ReplicateRequest) -> RequestResult:
        name, record = self._client.me.name, self._client.node.cluster_state
        is_leaving = name in order.leaving_nodes
        parts = [
            p for p in self._buffer_pool.shards(order.key) if is_leaving or p[0].owner is not None
        ]
        peer = choose_replica_peer(record, name, order.leaving_nodes) if record else None
        if peer is None or not parts:
            return RequestResult(order.request_id)
        # Training is waiting for a handover, so there is no traffic of its own to make way for.
        rate = math.inf if order.leaving_nodes else self._replica_rate / len(parts)

        async def put(slot: Buffer, part: SnapshotShard) -> str:
            try:
                await self._transfer.send_replica(peer, slot, part, rate)
            except OSError as error:
                await self.verify_buffer(slot)
                return str(error)
            return ""

        errors = await asyncio.gather(*(put(*one) for one in parts))
        return RequestResult(order.request_id, next(filter(None, errors), ""))

    async def save(self, order: SaveRequest) -> list[ShardWritten]:
        orphans = dict(order.substitute_writers).get(self._client.me.name, ())
        parts = [
            p
            for p in self._buffer_pool.shards(order.key)
            if p[0].owner is not None or p[1].rank in orphans
        ]
        folder = f"{order.staging_dir}/save-{order.request_id:024d}"

        async def write(slot: Buffer, part: SnapshotShard) -> ShardWritten:
            written = await self._writer.write(slot.fd, part.size, folder, order.keep)
            if written.is_corrupt:
                await self.verify_buffer(slot)
            return written

        loop, slow_s = asyncio.get_running_loop(), self._slow_save_s
        text = f"step {order.key.step} has been on its way to disk for {slow_s:.0f} s"
        began, alarm = loop.time(), loop.call_later(slow_s, self._warn, "storage_slow", text)
        with contextlib.ExitStack() as stack:
            stack.callback(alarm.cancel)
            for slot, _ in parts:
                stack.enter_context(self._buffer_pool.reference(slot))
            results = await asyncio.gather(*(write(*one) for one in parts))
        if parts and not any(written.error for written in results):
            self._slow_save_s = max(_SLOW_SAVE_S, 3 * (loop.time() - began))
        return results

    async def rescue(self, order: SaveRequest) -> RequestResult:
        results = await self.save(order)
        failed = next((written for written in results if written.error), None)
        if failed is None:
            return RequestResult(
                order.request_id, did_commit=any(written.committed for written in results)
            )
        if failed.is_fenced or failed.is_missing:  # the requesting node made the staging folder
            node = self._client.me.name
            return RequestResult(
                order.request_id, f"node {node} does not share that directory with the others"
            )
        return RequestResult(order.request_id, failed.error)

    async def verify_buffer(self, slot: Buffer) -> None:
        if (part := slot.shard) and not await self._buffer_pool.verify(slot):
            what = "replica" if slot.owner is None else "snapshot"
            text = f"the {what} of rank {part.rank}'s step {part.key.step} has a wrong checksum"
            self._warn("snapshot_damaged", text)
