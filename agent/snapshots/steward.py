"""Keeps this node's snapshots: hears its ranks, obeys the leader, and reports the stock."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from dataclasses import replace
from typing import Any

from elasticd.agent.channel import Channel
from elasticd.agent.cluster.client import Client
from elasticd.agent.core import directory_history, events
from elasticd.agent.core.faults import Finding
from elasticd.agent.core.signs import Blame
from elasticd.agent.core.stock import Copy, Directive, Key, Outcome, Save, Series, Stock
from elasticd.agent.guest import wire
from elasticd.agent.snapshots import memory, messages
from elasticd.agent.snapshots.courier import Courier
from elasticd.agent.snapshots.errands import Errands
from elasticd.agent.snapshots.finder import Finder
from elasticd.agent.snapshots.tenant import Tenant
from elasticd.agent.snapshots.vault import Slot, Vault
from elasticd.agent.snapshots.writer import Writer
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers.environment import Place

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_ALLOCATE_AGAIN_S = 5.0
_PEER_LOSS_S = 3.0


class Steward:
    def __init__(self, spec: JobSpec, client: Client, writer: Writer, spawn: Spawn) -> None:
        self._spec = spec
        self._client = client
        self._writer = writer
        self._spawn = spawn
        self.vault = vault = Vault(spec.snapshot_memory, spec.sysfs, self._changed)
        courier = Courier(client, vault)
        self._errands = Errands(client, vault, courier, writer, spec.replica_rate, self._warn)
        self._finder = Finder(client, vault, courier, self._errands)
        self._tenants: dict[int, Tenant] = {}  # by local rank
        self._serials: Counter[tuple[int, int]] = Counter()  # by generation and local rank
        self._directive = Directive()
        self._stock = Stock(replicates=bool(spec.replica_rate))
        self._reported = Stock()
        self._sealing = 0
        self._copying: tuple[Copy, asyncio.Task[None]] | None = None
        self.saving: tuple[Save, asyncio.Task[None]] | None = None
        self._rescue: Save | None = None  # the last one that this node began
        self._restored_directories: set[str] = set()
        self._is_changed = False

    def hear(self, place: Place, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        """Takes the descriptors that it needs out of the list."""
        tenant = self._tenants.get(place.local_rank)
        if isinstance(message, messages.Open) and tenant and tenant.channel is channel:
            self._spawn(self._readmit(place, tenant))
        elif isinstance(message, messages.Open):
            self._admit(place, channel, message)
        elif tenant is None or tenant.channel is not channel:
            return
        elif isinstance(message, messages.Fetch):
            self._spawn(self._finder.fetch(tenant, message, fds.pop() if fds else None))
        else:
            self._hear_tenant(tenant, message)
        self._changed()

    def obey(self, directive: Directive) -> None:
        self._directive = directive
        self._learn(directive.series)
        self._changed()

    def dismiss(self, but: Collection[int]) -> None:
        for tenant in self._tenants.values():
            tenant.is_dismissed = tenant.is_dismissed or tenant.opened.rank not in but
        self._changed()

    def evict(self, local_rank: int) -> None:
        """Its worker has unwound, perhaps without closing its Checkpointer."""
        if tenant := self._tenants.get(local_rank):
            tenant.channel.read()
            tenant.channel.close()

    def _admit(self, place: Place, channel: Channel, opened: messages.Open) -> None:
        is_worker = (opened.rank, opened.world_size) == (place.rank, place.world_size)
        is_occupied = place.local_rank in self._tenants
        if is_occupied or not is_worker:
            channel.send(messages.Opened(False, self._client.me.name, is_occupied))
            return
        channel.send(self._admission(opened.directory))
        self._serials = Counter(
            {k: n for k, n in self._serials.items() if k[0] == place.generation}
        )
        self._serials[place.generation, place.local_rank] += 1
        serial = self._serials[place.generation, place.local_rank]
        first = Key(place.generation, serial, 0, False, opened.directory, opened.world_size)
        tenant = Tenant(self.vault, channel, place.local_rank, opened, first)
        self._tenants[place.local_rank] = tenant
        self._writer.args = opened.writer_args or self._writer.args  # a `Progress` has none
        channel.on_close = lambda: self._part_with(tenant)

    def _admission(self, directory: str) -> messages.Opened:
        record = self._client.node.record
        history = directory_history.find(
            record.job.lessons.directories if record else (), directory
        )
        opened = messages.Opened(True, self._client.me.name, first_step=history.first_step)
        # --fresh excuses the checkpoints that were gone when this agent started, and no later loss.
        if self._spec.fresh and directory not in self._restored_directories:
            return opened
        if rescued := history.rescued:
            opened = replace(opened, rescued_step=rescued.step, rescued_to=rescued.directory)
        return replace(opened, saved_step=history.saved_step)

    async def _readmit(self, place: Place, tenant: Tenant) -> None:
        """It is about to go back to an earlier step, so what follows is another series."""
        async with tenant.sealing:
            if not tenant.channel.closed:
                self._part_with(tenant)
                self._admit(place, tenant.channel, tenant.opened)

    def _part_with(self, tenant: Tenant) -> None:
        del self._tenants[tenant.local_rank]
        tenant.close()
        self._report()  # ahead of its worker's exit, or the next generation could miss a part
        self._changed()

    def _hear_tenant(self, tenant: Tenant, message: wire.Message) -> None:
        first = tenant.first
        match message:
            case messages.Describe(staging, period_s, start, disk_step, problem):
                revision = self._stock.series.revision + 1 if self._stock.series else 0
                name = (first.generation, first.serial, revision, first.directory)
                settings = (staging, tenant.opened.keep, period_s)
                self._learn(Series(*name, *settings, start, disk_step, problem and problem[:1000]))
            case wire.Resumed(step):
                tenant.reading.close()
                tenant.seen = replace(first, step=step)
            case messages.NeedSlots(size) if size > 0:
                tenant.resize(size, self._share_for(tenant, size))
            case messages.Filled() if slot := tenant.take(message):
                self._sealing += 1
                self._spawn(self._seal(tenant, slot, message))
            case messages.Skipped(step):
                self._spawn(tenant.skip(step)).add_done_callback(lambda _: self._changed())
            case messages.Holding(call, passed):
                tenant.holding = (call, passed)
            case messages.Parked():
                tenant.is_parked = True
            case messages.Find():
                self._spawn(self._finder.find(tenant))
            case messages.Spoilt():
                self._spawn(self._finder.report(message))
            case messages.Trouble(kind, text):
                self._warn(kind[:50], text[:1000])

    def _learn(self, series: Series | None) -> None:
        known = self._stock.series
        if series and (known is None or series.age > known.age):
            self._stock = replace(self._stock, series=series)
            if self._spec.fresh and series.start is not None:
                self._restored_directories.add(series.directory)

    def _share_for(self, tenant: Tenant, size: int) -> memory.Share:
        spec, usable = self._spec, self.vault.usable()
        has_peers = bool(spec.replica_rate) and not spec.cluster.is_alone
        share = memory.share_out(usable, size, spec.workers, has_peers, tenant.opened.keep)
        self._stock = replace(self._stock, replicates=share.replicates)
        if share.slots < 2 or (has_peers and not share.replicates):
            self._warn(
                "snapshot_memory_short",
                f"snapshots need {share.wanted} x {memory.show(size * spec.workers)} of memory, "
                f"and {memory.show(usable)} can be had: going on "
                + ("with the disk alone" if share.slots < 2 else "without replicas"),
            )
        return share

    async def _seal(self, tenant: Tenant, slot: Slot, filled: messages.Filled) -> None:
        try:
            key, is_finite = await tenant.seal(slot, filled)
            if not is_finite:
                reason = f"rank {tenant.opened.rank}'s weights are not finite at step {key.step}"
                refusal = f"{reason}. If such values are intended, pass check_finite=False"
                self._stock = replace(self._stock, refused=(key, refusal))
                earlier = self._stock.not_finite
                if earlier is None or earlier[0].generation != key.generation:
                    self._stock = replace(self._stock, not_finite=(key, tenant.opened.rank))
                    self._warn("weights_not_finite", reason)
        except OSError as error:
            reason = f"cannot read the snapshot of step {filled.step} ({error})"
            self._stock = replace(self._stock, refused=(tenant.seen or tenant.first, reason))
            self._warn("snapshot_damaged", reason)
        finally:
            self._sealing -= 1
            self._changed()

    async def _allocate(self, tenant: Tenant, slot: Slot) -> None:
        share = tenant.share
        try:
            await self.vault.allocate(slot, tenant.first.directory)
            tenant.is_starved = False
        except OSError as error:
            text = f"cannot allocate {memory.show(slot.capacity)} for a snapshot ({error})"
            self._warn("snapshot_memory_short", text)
            tenant.share, tenant.is_starved = None, True
            await asyncio.sleep(_ALLOCATE_AGAIN_S)
            tenant.share = tenant.share or share
            self._changed()

    async def _copy(self, order: Copy) -> None:
        outcome = await self._errands.copy(order)
        self._stock = replace(self._stock, copied=outcome)
        self._changed()
        if outcome.error:
            await asyncio.sleep(_PEER_LOSS_S)  # the loss of that peer is news enough
            record = self._client.node.record
            if record and record.job.live and record.job.generation == order.key.generation:
                self._warn(
                    "replica_failed", f"step {order.key.step} has no replica: {outcome.error}"
                )

    async def _save(self, order: Save) -> None:
        results = await self._errands.save(order)
        failed = next((written for written in results if written.error), None)
        outcome = Outcome(order.token)
        if failed:
            outcome = Outcome(order.token, failed.error, is_missing=failed.is_missing)
        stock = replace(self._stock, written=outcome)
        if any(written.committed for written in results):
            stock = replace(stock, committed=(order.staging, order.key.step))
        self._stock, self.saving, series = stock, None, stock.series
        is_fatal = failed is not None and (failed.is_fenced or failed.is_fatal)
        if failed and is_fatal and series and series.staging == order.staging:
            for tenant in self._tenants.values():
                tenant.fatal = failed.error if series.has(tenant.first) else None
        self._changed()

    async def _write_rescue(self, order: Save) -> None:
        outcome = await self._errands.rescue(order)
        self._stock = replace(self._stock, rescued=outcome)
        self._changed()

    def _changed(self) -> None:
        if not self._is_changed:
            self._is_changed = True
            self._spawn(self._settle())

    async def _settle(self) -> None:
        self._is_changed = False
        directive, stock = self._directive, self._stock
        self.vault.drop_unwanted(directive)
        copy, save = directive.copy, directive.save
        if copy and copy != (self._copying and self._copying[0]):
            if self._copying and not (
                stock.copied and stock.copied.token == self._copying[0].token
            ):
                self._copying[1].cancel()
            self._copying = (copy, self._spawn(self._copy(copy)))
        if save and not self.saving and not (stock.written and stock.written.token == save.token):
            self.saving = (save, self._spawn(self._save(save)))
        if directive.rescue and directive.rescue != self._rescue:
            self._rescue = directive.rescue
            self._spawn(self._write_rescue(directive.rescue))
        for tenant in list(self._tenants.values()):
            if slot := tenant.missing_slot():
                self._spawn(self._allocate(tenant, slot))
            tenant.lend()
            tenant.instruct(directive, self.saving and self.saving[0].key)
        self._report()

    def _report(self) -> None:
        tenants = list(self._tenants.values())
        is_open = len(tenants) == self._spec.workers
        seen = [tenant.seen for tenant in tenants if tenant.seen]
        oldest = min(seen) if is_open and len(seen) == len(tenants) else None
        calls = [tenant.holding for tenant in tenants if tenant.holding]
        is_held = is_open and len(calls) == len(tenants) and min(calls)[0] == max(calls)[0]
        is_parked = is_open and all(tenant.is_parked for tenant in tenants)
        stock = replace(
            self._stock,
            # While the ranks run, a step is news only once they all have it.
            held=tuple(h for h in self.vault.held() if not (oldest and h.key > oldest and h.own)),
            is_open=is_open,
            is_sealing=bool(self._sealing) and not is_open,
            seen=oldest,
            slots=min((max(1, t.share.slots) for t in tenants if t.share), default=None),
            every=max((tenant.every for tenant in tenants), default=1),
            holding=max(calls) if is_held else None,
            is_parked=is_parked and not self._sealing,
        )
        if stock != self._reported:
            self._reported = stock
            self._client.emit(events.Stocked(stock))

    def _warn(self, kind: str, text: str) -> None:
        self._client.emit(events.Found(Finding(kind, Blame.NONE, text)))
