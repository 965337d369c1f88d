"""The agent's side of one rank's Checkpointer: lends it slots, and takes them back filled."""

import asyncio
import contextlib
from dataclasses import replace

from elasticd.agent.channel import Channel
from elasticd.agent.core.stock import Directive, Key
from elasticd.agent.offload import in_thread
from elasticd.agent.snapshots import blocks, messages
from elasticd.agent.snapshots.memory import Share
from elasticd.agent.snapshots.vault import SLOW_S, Part, Slot, Vault

_LAST_TRIES = 3


class Tenant:
    def __init__(
        self, vault: Vault, channel: Channel, local_rank: int, opened: messages.Open, first: Key
    ) -> None:
        self._vault = vault
        self.channel = channel
        self.local_rank = local_rank
        self.opened = opened
        self.first = first  # its series' key for step 0
        self.seen: Key | None = None
        self.share: Share | None = None
        self.every = 1
        self.holding: tuple[int, int] | None = None
        self.is_parked = self.is_dismissed = False
        self.is_starved = False  # the last allocation has failed
        self.fatal: str | None = None
        self.reading = contextlib.ExitStack()  # the slots that it is restoring from
        self.sealing = asyncio.Lock()
        self._size = 0
        self._lent: dict[int, Slot] = {}
        self._orders = messages.Orders()

    def resize(self, size: int, share: Share) -> None:
        self._size, self.share = size, share
        self._take_back()

    def missing_slot(self) -> Slot | None:
        """Gives up the free slots that are of no use to it, and returns one to allocate."""
        if self.share is None or self.fatal:
            return None
        count, is_file = max(1, self.share.slots), not self.share.slots
        for slot in self._slots:
            is_fit = slot.fits(self._size) and slot.is_file == is_file
            if slot.is_free and not (is_fit and len(self._slots) <= count):
                self._vault.remove(slot)
        is_allocating = any(slot.fd < 0 for slot in self._slots)
        if is_allocating or len(self._slots) >= count:
            return None
        return Slot(self.local_rank, self._size, is_file)

    def lend(self) -> None:
        for slot in self._slots:
            if slot.is_free and self.share:
                slot.users += 1
                self._lent[slot.number] = slot
                self.channel.send(messages.Lend(slot.number, self._size), [slot.fd])

    def take(self, filled: messages.Filled) -> Slot | None:
        """The caller is then its user."""
        slot = self._lent.get(filled.slot)
        if slot is None or not 0 < blocks.sealed_size(filled.size) <= slot.capacity:
            return None
        self.every = max(1, filled.every)
        return self._lent.pop(filled.slot)

    async def seal(self, slot: Slot, filled: messages.Filled) -> tuple[Key, bool]:
        """Returns its key, and whether its weights are finite. A file may raise OSError."""
        key = replace(self.first, step=filled.step, final=filled.final)
        async with self.sealing:  # in the order in which they were filled
            try:
                is_finite = await in_thread(
                    lambda: blocks.seal(slot.fd, filled.size, filled.floats), SLOW_S, "sealing"
                )
            finally:
                self.seen, slot.users = key, slot.users - 1
            slot.hold(Part(key, self.opened.rank, filled.size, filled.due) if is_finite else None)
        return key, is_finite

    async def skip(self, step: int) -> None:
        async with self.sealing:
            self.seen = replace(self.first, step=step)

    def instruct(self, directive: Directive, saving: Key | None) -> None:
        series, call, setback = directive.series, directive.call, directive.setback
        if series is None or not series.has(self.first):
            directive, call, setback = Directive(), None, None
        kept = [slot.part and slot.part.key in (*directive.keep, saving) for slot in self._slots]
        is_complete = self.is_starved or bool(self.share and len(kept) >= max(1, self.share.slots))
        is_last = setback and setback.key.final and (setback.final or setback.tries >= _LAST_TRIES)
        orders = messages.Orders(
            every=directive.every,
            is_full=is_complete and all(kept),
            call=call.token if call else 0,
            call_step=call.step if call else None,
            call_stops=bool(call and call.stop),
            called_step=directive.called_step,
            durable_step=directive.durable_step,
            failure=setback.reason if setback and is_last else None,
            fatal=self.fatal,
            is_dismissed=self.is_dismissed,
        )
        if orders != self._orders:
            self._orders = orders
            self.channel.send(orders)

    def close(self) -> None:
        self.reading.close()
        self._take_back()

    @property
    def _slots(self) -> list[Slot]:
        return [slot for slot in self._vault.slots if slot.owner == self.local_rank]

    def _take_back(self) -> None:
        while self._lent:
            self._lent.popitem()[1].users -= 1
