"""This node's share in the leader's orders to copy a snapshot to a peer, or to write it to disk."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from elasticd.agent.cluster.client import Client
from elasticd.agent.core.partners import partner
from elasticd.agent.core.stock import Copy, Outcome, Save
from elasticd.agent.snapshots.courier import Courier
from elasticd.agent.snapshots.messages import Written
from elasticd.agent.snapshots.vault import Part, Slot, Vault
from elasticd.agent.snapshots.writer import Writer

_SLOW_SAVE_S = 60.0


class Errands:
    def __init__(
        self,
        client: Client,
        vault: Vault,
        courier: Courier,
        writer: Writer,
        rate: int,
        warn: Callable[[str, str], None],
    ) -> None:
        self._client = client
        self._vault = vault
        self._courier = courier
        self._writer = writer
        self._rate = rate
        self._warn = warn
        self._slow_s = _SLOW_SAVE_S

    async def copy(self, order: Copy) -> Outcome:
        name, record = self._client.me.name, self._client.node.record
        is_leaving = name in order.leavers
        parts = [p for p in self._vault.parts(order.key) if is_leaving or p[0].owner is not None]
        peer = partner(record, name, order.leavers) if record else None
        if peer is None or not parts:
            return Outcome(order.token)
        # Training is waiting for a handover, so there is no traffic of its own to make way for.
        rate = math.inf if order.leavers else self._rate / len(parts)

        async def put(slot: Slot, part: Part) -> str:
            try:
                await self._courier.put(peer, slot, part, rate)
            except OSError as error:
                await self.check(slot)
                return str(error)
            return ""

        errors = await asyncio.gather(*(put(*one) for one in parts))
        return Outcome(order.token, next(filter(None, errors), ""))

    async def save(self, order: Save) -> list[Written]:
        orphans = dict(order.stand_ins).get(self._client.me.name, ())
        parts = [
            p
            for p in self._vault.parts(order.key)
            if p[0].owner is not None or p[1].rank in orphans
        ]
        folder = f"{order.staging}/save-{order.token:024d}"

        async def write(slot: Slot, part: Part) -> Written:
            written = await self._writer.write(slot.fd, part.size, folder, order.keep)
            if written.is_damaged:
                await self.check(slot)
            return written

        loop, slow_s = asyncio.get_running_loop(), self._slow_s
        text = f"step {order.key.step} has been on its way to disk for {slow_s:.0f} s"
        began, alarm = loop.time(), loop.call_later(slow_s, self._warn, "storage_slow", text)
        with contextlib.ExitStack() as stack:
            stack.callback(alarm.cancel)
            for slot, _ in parts:
                stack.enter_context(self._vault.using(slot))
            results = await asyncio.gather(*(write(*one) for one in parts))
        if parts and not any(written.error for written in results):
            self._slow_s = max(_SLOW_SAVE_S, 3 * (loop.time() - began))
        return results

    async def rescue(self, order: Save) -> Outcome:
        results = await self.save(order)
        failed = next((written for written in results if written.error), None)
        if failed is None:
            return Outcome(order.token, committed=any(written.committed for written in results))
        if failed.is_fenced or failed.is_missing:  # the requesting node made the staging folder
            node = self._client.me.name
            return Outcome(
                order.token, f"node {node} does not share that directory with the others"
            )
        return Outcome(order.token, failed.error)

    async def check(self, slot: Slot) -> None:
        if (part := slot.part) and not await self._vault.check(slot):
            what = "replica" if slot.owner is None else "snapshot"
            text = f"the {what} of rank {part.rank}'s step {part.key.step} has a wrong checksum"
            self._warn("snapshot_damaged", text)
