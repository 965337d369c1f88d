"""Answers a rank that is restoring: which snapshots there are, and their bytes, from any node."""

import asyncio
import os
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from elasticd.agent.cluster.client import Client
from elasticd.agent.core.record import Peer
from elasticd.agent.core.stock import Key
from elasticd.agent.offload import unix_time
from elasticd.agent.snapshots import messages
from elasticd.agent.snapshots.courier import Courier
from elasticd.agent.snapshots.errands import Errands
from elasticd.agent.snapshots.tenant import Tenant
from elasticd.agent.snapshots.vault import SLOW_S, Part, Vault

Sizes = dict[str, dict[int, int]]  # of a snapshot's shards, by node and rank

_MAX_SNAPSHOTS = 4
_SILENCE_S, _ASK_AGAIN_S = 120.0, 0.2
_KEY = TypeAdapter(Key)
_PARTS = TypeAdapter(list[Part])


class Finder:
    def __init__(self, client: Client, vault: Vault, courier: Courier, errands: Errands) -> None:
        self._client = client
        self._vault = vault
        self._courier = courier
        self._errands = errands
        self._gather = client.gather
        client.answers |= {"parts": self._list, "check_part": self._check}

    async def find(self, tenant: Tenant) -> None:
        """Asks again while a node is silent, since going back to an older step cannot be undone."""
        directory, deadline = tenant.first.directory, unix_time() + _SILENCE_S
        while not tenant.channel.closed:
            sizes, silent = await self._inventory(directory)
            complete = [key for key in sorted(sizes, reverse=True) if _is_complete(key, sizes[key])]
            newest = self._client.node.known.directive.newest
            if not silent or (newest and newest in complete):
                snapshots = [{"key": asdict(key), "sizes": sizes[key]} for key in complete]
                tenant.channel.send(messages.Found(snapshots[:_MAX_SNAPSHOTS]))
                return
            if unix_time() > deadline:
                error = f"node {silent[0]} has not said which snapshots it holds"
                tenant.channel.send(messages.Found([], error))
                return
            await asyncio.sleep(_ASK_AGAIN_S)

    async def fetch(self, tenant: Tenant, order: messages.Fetch, fd: int | None) -> None:
        key, fds, error = _KEY.validate_python(order.key), [], ""
        try:
            if fd is not None:
                await self._courier.get(self._peer(order.node), key, order.rank, order.ranges, fd)
            elif (slot := self._vault.find(key, order.rank)) and not tenant.channel.closed:
                tenant.reading.enter_context(self._vault.using(slot))
                fds = [slot.fd]
            else:
                error = f"{order.node} no longer has it"
        except OSError as problem:
            error = str(problem)
        finally:
            if fd is not None:
                os.close(fd)
        tenant.channel.send(messages.Fetched(error), fds)

    async def report(self, spoilt: messages.Spoilt) -> None:
        """Its holder checks for itself: the damage may have happened on the way."""
        record = self._client.node.record
        if record and (member := record.by_name.get(spoilt.node)):
            question = {"key": spoilt.key, "rank": spoilt.rank}
            await self._client.query(member.peer.address, "check_part", question, SLOW_S)

    async def _inventory(self, directory: str) -> tuple[dict[Key, Sizes], list[str]]:
        """Returns the directory's shards, and the members that gave no valid answer."""
        sizes: dict[Key, Sizes] = defaultdict(lambda: defaultdict(dict))
        silent = []
        for node, answer in (await self._gather("parts", {})).items():
            try:
                parts = _PARTS.validate_python((answer or {}).get("parts"))
            except ValueError:
                silent.append(node)
                continue
            for part in parts:
                if part.key.directory == directory:
                    sizes[part.key][node][part.rank] = part.size
        record = self._client.node.record
        members = (
            {member.peer.name for member in record.members if not member.lost} if record else ()
        )
        return sizes, [node for node in silent if node in members]

    def _peer(self, name: str) -> Peer:
        record = self._client.node.record
        member = record.by_name.get(name) if record else None
        if member is None or member.lost:
            raise OSError(f"{name} has left the job")
        return member.peer

    async def _list(self, _: dict[str, Any]) -> dict[str, Any]:
        return {"parts": [asdict(slot.part) for slot in self._vault.slots if slot.part]}

    async def _check(self, question: dict[str, Any]) -> dict[str, Any]:
        key = _KEY.validate_python(question.get("key"))
        if slot := self._vault.find(key, question.get("rank", -1)):
            await self._errands.check(slot)
        return {}


def _is_complete(key: Key, sizes: Sizes) -> bool:
    return len({rank for ranks in sizes.values() for rank in ranks}) == key.world_size
