"""Answers a rank that is restoring: which snapshots there are, and their bytes, from any node."""

import contextlib
import os
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from elasticd.agent.cluster.client import Client
from elasticd.agent.core.record import Peer
from elasticd.agent.core.stock import Key
from elasticd.agent.snapshots import messages
from elasticd.agent.snapshots.courier import Courier
from elasticd.agent.snapshots.errands import Errands
from elasticd.agent.snapshots.tenant import Tenant
from elasticd.agent.snapshots.vault import SLOW_S, Part, Vault

_MAX_SNAPSHOTS = 4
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
        sizes: dict[Key, dict[str, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
        for node, answer in (await self._gather("parts", {})).items():
            with contextlib.suppress(ValueError):  # as good as no answer
                for part in _PARTS.validate_python((answer or {}).get("parts")):
                    if part.key.directory == tenant.first.directory:
                        sizes[part.key][node][part.rank] = part.size
        whole = [
            {"key": asdict(key), "sizes": by_node}
            for key, by_node in sorted(sizes.items(), key=lambda item: item[0], reverse=True)
            if len({rank for ranks in by_node.values() for rank in ranks}) == key.world_size
        ]
        tenant.channel.send(messages.Found(whole[:_MAX_SNAPSHOTS]))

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
