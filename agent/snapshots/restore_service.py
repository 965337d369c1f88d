"""Answers a rank that is restoring: which snapshots there are, and their bytes, from any node."""

import asyncio
import os
from collections import defaultdict
from typing import Any

import msgspec

from elasticd.agent.aio import unix_time
from elasticd.agent.core.model.cluster_state import Peer
from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.snapshots.buffer_pool import IO_TIMEOUT_S, BufferPool, SnapshotShard
from elasticd.agent.snapshots.executor import PlanExecutor
from elasticd.agent.snapshots.session import RankSession
from elasticd.agent.snapshots.transfer import SnapshotTransfer

ShardSizes = dict[str, dict[int, int]]  # of a snapshot's shards, by node and rank

_MAX_SNAPSHOTS = 4
_LIST_TIMEOUT_S, _RETRY_S = 120.0, 0.2


class RestoreService:
    def __init__(
        self,
        client: RendezvousClient,
        vault: BufferPool,
        courier: SnapshotTransfer,
        errands: PlanExecutor,
    ) -> None:
        self._client = client
        self._buffer_pool = vault
        self._transfer = courier
        self._executor = errands
        self._gather = client.query_all_nodes
        client.query_handlers |= {
            "parts": self._handle_list_query,
            "check_part": self._handle_verify_query,
        }

    async def list_snapshots(self, tenant: RankSession) -> None:
        """Asks again while a node is silent, since going back to an older step cannot be undone."""
        directory, deadline = tenant.base_key.directory, unix_time() + _LIST_TIMEOUT_S
        while not tenant.channel.is_closed:
            sizes, silent = await self._collect_inventory(directory)
            complete = [key for key in sorted(sizes, reverse=True) if _is_complete(key, sizes[key])]
            newest = self._client.node.consensus_state.snapshot_plan.newest_complete
            if not silent or (newest and newest in complete):
                snapshots = [
                    {"key": msgspec.to_builtins(key), "sizes": sizes[key]} for key in complete
                ]
                tenant.channel.send(snapshot_messages.SnapshotList(snapshots[:_MAX_SNAPSHOTS]))
                return
            if unix_time() > deadline:
                error = f"node {silent[0]} has not said which snapshots it holds"
                tenant.channel.send(snapshot_messages.SnapshotList([], error))
                return
            await asyncio.sleep(_RETRY_S)

    async def fetch_shard(
        self, tenant: RankSession, order: snapshot_messages.FetchShard, fd: int | None
    ) -> None:
        key, fds, error = msgspec.convert(order.key, SnapshotKey), [], ""
        try:
            if fd is not None:
                await self._transfer.fetch_ranges(
                    self._find_peer(order.node), key, order.rank, order.ranges, fd
                )
            elif (slot := self._buffer_pool.find(key, order.rank)) and not tenant.channel.is_closed:
                tenant.restore_refs.enter_context(self._buffer_pool.reference(slot))
                fds = [slot.fd]
            else:
                error = f"{order.node} no longer has it"
        except OSError as problem:
            error = str(problem)
        finally:
            if fd is not None:
                os.close(fd)
        tenant.channel.send(snapshot_messages.ShardFetched(error), fds)

    async def report_corruption(self, spoilt: snapshot_messages.ReportCorruption) -> None:
        """Its holder checks for itself: the damage may have happened on the way."""
        record = self._client.node.cluster_state
        if record and (member := record.members_by_name.get(spoilt.node)):
            question = {"key": spoilt.key, "rank": spoilt.rank}
            await self._client.query(member.peer.address, "check_part", question, IO_TIMEOUT_S)

    async def _collect_inventory(
        self, directory: str
    ) -> tuple[dict[SnapshotKey, ShardSizes], list[str]]:
        """Returns the directory's shards, and the members that gave no valid answer."""
        sizes: dict[SnapshotKey, ShardSizes] = defaultdict(lambda: defaultdict(dict))
        silent = []
        for node, answer in (await self._gather("parts", {})).items():
            try:
                parts = msgspec.convert((answer or {}).get("parts"), list[SnapshotShard])
            except ValueError:
                silent.append(node)
                continue
            for part in parts:
                if part.key.directory == directory:
                    sizes[part.key][node][part.rank] = part.size
        record = self._client.node.cluster_state
        members = (
            {member.peer.name for member in record.members if not member.lost_reason}
            if record
            else ()
        )
        return sizes, [node for node in silent if node in members]

    def _find_peer(self, name: str) -> Peer:
        record = self._client.node.cluster_state
        member = record.members_by_name.get(name) if record else None
        if member is None or member.lost_reason:
            raise OSError(f"{name} has left the job")
        return member.peer

    async def _handle_list_query(self, _: dict[str, Any]) -> dict[str, Any]:
        return {
            "parts": [
                msgspec.to_builtins(slot.shard) for slot in self._buffer_pool.buffers if slot.shard
            ]
        }

    async def _handle_verify_query(self, question: dict[str, Any]) -> dict[str, Any]:
        key = msgspec.convert(question.get("key"), SnapshotKey)
        if slot := self._buffer_pool.find(key, question.get("rank", -1)):
            await self._executor.verify_buffer(slot)
        return {}


def _is_complete(key: SnapshotKey, sizes: ShardSizes) -> bool:
    return len({rank for ranks in sizes.values() for rank in ranks}) == key.world_size
