"""Keeps this node's snapshots: hears its ranks, obeys the leader, and reports the stock."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from elasticd.agent.core import events
from elasticd.agent.core.model import directory_history, replace
from elasticd.agent.core.model.faults import FaultDomain, Finding
from elasticd.agent.core.model.snapshots import (
    CheckpointerInfo,
    ReplicateRequest,
    RequestResult,
    SaveRequest,
    SnapshotKey,
    SnapshotPlan,
    SnapshotReport,
)
from elasticd.agent.process.ipc_server import IpcChannel
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.runtime.ipc import framing, snapshot_messages, worker_messages
from elasticd.agent.snapshots import memory_budget
from elasticd.agent.snapshots.buffer_pool import Buffer, BufferPool
from elasticd.agent.snapshots.executor import PlanExecutor
from elasticd.agent.snapshots.restore_service import RestoreService
from elasticd.agent.snapshots.session import RankSession
from elasticd.agent.snapshots.transfer import SnapshotTransfer
from elasticd.agent.snapshots.writer_client import WriterClient
from elasticd.agent.spec import JobSpec, RankInfo

SpawnTask = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_ALLOCATE_RETRY_S = 5.0
_PEER_LOSS_GRACE_S = 3.0


class SnapshotManager:
    def __init__(
        self, spec: JobSpec, client: RendezvousClient, writer: WriterClient, spawn: SpawnTask
    ) -> None:
        self._spec = spec
        self._client = client
        self._writer = writer
        self._spawn = spawn
        self.buffer_pool = vault = BufferPool(
            spec.snapshot_memory, spec.sysfs, self._schedule_reconcile
        )
        courier = SnapshotTransfer(client, vault)
        self._executor = PlanExecutor(client, vault, courier, writer, spec.replica_rate, self._warn)
        self._restore_service = RestoreService(client, vault, courier, self._executor)
        self._sessions: dict[int, RankSession] = {}  # by local rank
        self._session_counts: Counter[tuple[int, int]] = Counter()  # by generation and local rank
        self._snapshot_plan = SnapshotPlan()
        self._snapshot_report = SnapshotReport(can_replicate=bool(spec.replica_rate))
        self._last_sent_report = SnapshotReport()
        self._pending_checksums = 0
        self._active_replication: tuple[ReplicateRequest, asyncio.Task[None]] | None = None
        self.active_save: tuple[SaveRequest, asyncio.Task[None]] | None = None
        self._last_rescue: SaveRequest | None = None  # the last one that this node began
        self._restored_directories: set[str] = set()
        self._is_reconcile_pending = False

    def handle_message(
        self, place: RankInfo, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]
    ) -> None:
        """Takes the descriptors that it needs out of the list."""
        tenant = self._sessions.get(place.local_rank)
        if (
            isinstance(message, snapshot_messages.OpenSession)
            and tenant
            and tenant.channel is channel
        ):
            self._spawn(self._reopen_session(place, tenant))
        elif isinstance(message, snapshot_messages.OpenSession):
            self._open_session(place, channel, message)
        elif tenant is None or tenant.channel is not channel:
            return
        elif isinstance(message, snapshot_messages.FetchShard):
            self._spawn(
                self._restore_service.fetch_shard(tenant, message, fds.pop() if fds else None)
            )
        else:
            self._handle_session_message(tenant, message)
        self._schedule_reconcile()

    def apply_plan(self, directive: SnapshotPlan) -> None:
        self._snapshot_plan = directive
        self._update_checkpointer(directive.checkpointer)
        self._schedule_reconcile()

    def request_exit(self, except_ranks: Collection[int]) -> None:
        for tenant in self._sessions.values():
            tenant.should_exit = tenant.should_exit or tenant.open_request.rank not in except_ranks
        self._schedule_reconcile()

    def disconnect_rank(self, local_rank: int) -> None:
        """Its worker has unwound, perhaps without closing its Checkpointer."""
        if tenant := self._sessions.get(local_rank):
            tenant.channel.read_messages()
            tenant.channel.close()

    def _open_session(
        self, place: RankInfo, channel: IpcChannel, opened: snapshot_messages.OpenSession
    ) -> None:
        is_worker = (opened.rank, opened.world_size) == (place.rank, place.world_size)
        is_occupied = place.local_rank in self._sessions
        if is_occupied or not is_worker:
            channel.send(snapshot_messages.SessionOpened(False, self._client.me.name, is_occupied))
            return
        channel.send(self._make_open_reply(opened.directory))
        self._session_counts = Counter(
            {k: n for k, n in self._session_counts.items() if k[0] == place.generation}
        )
        self._session_counts[place.generation, place.local_rank] += 1
        serial = self._session_counts[place.generation, place.local_rank]
        first = SnapshotKey(place.generation, serial, 0, False, opened.directory, opened.world_size)
        tenant = RankSession(self.buffer_pool, channel, place.local_rank, opened, first)
        self._sessions[place.local_rank] = tenant
        self._writer.args = opened.writer_args or self._writer.args  # a `Progress` has none
        channel.on_close = lambda: self._close_session(tenant)

    def _make_open_reply(self, directory: str) -> snapshot_messages.SessionOpened:
        record = self._client.node.cluster_state
        history = directory_history.find(
            record.job.history.directories if record else (), directory
        )
        opened = snapshot_messages.SessionOpened(
            True, self._client.me.name, first_step=history.first_step
        )
        # --fresh excuses the checkpoints that were gone when this agent started, and no later loss.
        if self._spec.fresh and directory not in self._restored_directories:
            return opened
        if rescued := history.rescued:
            opened = replace(opened, rescued_step=rescued.step, rescued_to=rescued.directory)
        return replace(opened, saved_step=history.saved_step)

    async def _reopen_session(self, place: RankInfo, tenant: RankSession) -> None:
        """It is about to go back to an earlier step, so what follows is another series."""
        async with tenant.checksum_lock:
            if not tenant.channel.is_closed:
                self._close_session(tenant)
                self._open_session(place, tenant.channel, tenant.open_request)

    def _close_session(self, tenant: RankSession) -> None:
        del self._sessions[tenant.local_rank]
        tenant.close()
        self._send_report()  # ahead of its worker's exit, or the next generation could miss a part
        self._schedule_reconcile()

    def _handle_session_message(self, tenant: RankSession, message: framing.IpcMessage) -> None:
        first = tenant.base_key
        match message:
            case snapshot_messages.DescribeCheckpointer(
                staging, period_s, start, disk_step, problem
            ):
                revision = (
                    self._snapshot_report.checkpointer.revision + 1
                    if self._snapshot_report.checkpointer
                    else 0
                )
                name = (first.generation, first.checkpointer_index, revision, first.directory)
                settings = (staging, tenant.open_request.keep, period_s)
                self._update_checkpointer(
                    CheckpointerInfo(*name, *settings, start, disk_step, problem and problem[:1000])
                )
            case worker_messages.TrainingResumed(step):
                tenant.restore_refs.close()
                tenant.last_reported_key = replace(first, step=step)
            case snapshot_messages.RequestBuffers(size) if size > 0:
                tenant.resize(size, self._compute_budget(tenant, size))
            case snapshot_messages.BufferFilled() if slot := tenant.take_filled_buffer(message):
                self._pending_checksums += 1
                self._spawn(self._finalize_shard(tenant, slot, message))
            case snapshot_messages.SnapshotSkipped(step):
                self._spawn(tenant.mark_skipped(step)).add_done_callback(
                    lambda _: self._schedule_reconcile()
                )
            case snapshot_messages.BarrierReached(call, passed):
                tenant.barrier_reached = (call, passed)
            case snapshot_messages.ReadyToStop():
                tenant.is_ready_to_stop = True
            case snapshot_messages.ListSnapshots():
                self._spawn(self._restore_service.list_snapshots(tenant))
            case snapshot_messages.ReportCorruption():
                self._spawn(self._restore_service.report_corruption(message))
            case snapshot_messages.ReportFinding(kind, text):
                self._warn(kind[:50], text[:1000])

    def _update_checkpointer(self, series: CheckpointerInfo | None) -> None:
        known = self._snapshot_report.checkpointer
        if series and (known is None or series.sort_key > known.sort_key):
            self._snapshot_report = replace(self._snapshot_report, checkpointer=series)
            if self._spec.fresh and series.start_step is not None:
                self._restored_directories.add(series.directory)

    def _compute_budget(self, tenant: RankSession, size: int) -> memory_budget.MemoryBudget:
        spec, usable = self._spec, self.buffer_pool.usable_bytes()
        has_peers = bool(spec.replica_rate) and not spec.rendezvous.is_standalone
        share = memory_budget.compute_budget(
            usable, size, spec.local_world_size, has_peers, tenant.open_request.keep
        )
        self._snapshot_report = replace(self._snapshot_report, can_replicate=share.can_replicate)
        if share.buffers_per_rank < 2 or (has_peers and not share.can_replicate):
            self._warn(
                "snapshot_memory_short",
                f"snapshots need {share.buffers_needed} x {memory_budget.format_bytes(size * spec.local_world_size)} of memory, "
                f"and {memory_budget.format_bytes(usable)} can be had: going on "
                + ("with the disk alone" if share.buffers_per_rank < 2 else "without replicas"),
            )
        return share

    async def _finalize_shard(
        self, tenant: RankSession, slot: Buffer, filled: snapshot_messages.BufferFilled
    ) -> None:
        try:
            key, is_finite = await tenant.finalize_shard(slot, filled)
            if not is_finite:
                reason = (
                    f"rank {tenant.open_request.rank}'s weights are not finite at step {key.step}"
                )
                refusal = f"{reason}. If such values are intended, pass check_finite=False"
                self._snapshot_report = replace(
                    self._snapshot_report, rejected_shard=(key, refusal)
                )
                earlier = self._snapshot_report.first_non_finite
                if earlier is None or earlier[0].generation != key.generation:
                    self._snapshot_report = replace(
                        self._snapshot_report, first_non_finite=(key, tenant.open_request.rank)
                    )
                    self._warn("weights_not_finite", reason)
        except OSError as error:
            reason = f"cannot read the snapshot of step {filled.step} ({error})"
            self._snapshot_report = replace(
                self._snapshot_report,
                rejected_shard=(tenant.last_reported_key or tenant.base_key, reason),
            )
            self._warn("snapshot_damaged", reason)
        finally:
            self._pending_checksums -= 1
            self._schedule_reconcile()

    async def _allocate(self, tenant: RankSession, slot: Buffer) -> None:
        share = tenant.budget
        try:
            await self.buffer_pool.allocate(slot, tenant.base_key.directory)
            tenant.has_allocation_failed = False
        except OSError as error:
            text = f"cannot allocate {memory_budget.format_bytes(slot.capacity)} for a snapshot ({error})"
            self._warn("snapshot_memory_short", text)
            tenant.budget, tenant.has_allocation_failed = None, True
            await asyncio.sleep(_ALLOCATE_RETRY_S)
            tenant.budget = tenant.budget or share
            self._schedule_reconcile()

    async def _replicate(self, order: ReplicateRequest) -> None:
        outcome = await self._executor.replicate(order)
        self._snapshot_report = replace(self._snapshot_report, replicate_result=outcome)
        self._schedule_reconcile()
        if outcome.error:
            await asyncio.sleep(_PEER_LOSS_GRACE_S)  # the loss of that peer is news enough
            record = self._client.node.cluster_state
            if record and record.job.live and record.job.generation == order.key.generation:
                self._warn(
                    "replica_failed", f"step {order.key.step} has no replica: {outcome.error}"
                )

    async def _save(self, order: SaveRequest) -> None:
        results = await self._executor.save(order)
        failed = next((written for written in results if written.error), None)
        outcome = RequestResult(order.request_id)
        if failed:
            outcome = RequestResult(
                order.request_id, failed.error, is_directory_missing=failed.is_missing
            )
        stock = replace(self._snapshot_report, save_result=outcome)
        if any(written.committed for written in results):
            stock = replace(stock, last_commit=(order.staging_dir, order.key.step))
        self._snapshot_report, self.active_save, series = stock, None, stock.checkpointer
        is_fatal = failed is not None and (failed.is_fenced or failed.is_fatal)
        if failed and is_fatal and series and series.staging_dir == order.staging_dir:
            for tenant in self._sessions.values():
                tenant.fatal_error = failed.error if series.owns(tenant.base_key) else None
        self._schedule_reconcile()

    async def _write_rescue(self, order: SaveRequest) -> None:
        outcome = await self._executor.rescue(order)
        self._snapshot_report = replace(self._snapshot_report, rescue_result=outcome)
        self._schedule_reconcile()

    def _schedule_reconcile(self) -> None:
        if not self._is_reconcile_pending:
            self._is_reconcile_pending = True
            self._spawn(self._reconcile())

    async def _reconcile(self) -> None:
        self._is_reconcile_pending = False
        directive, stock = self._snapshot_plan, self._snapshot_report
        self.buffer_pool.drop_obsolete(directive)
        copy, save = directive.replicate, directive.save
        if copy and copy != (self._active_replication and self._active_replication[0]):
            if self._active_replication and not (
                stock.replicate_result
                and stock.replicate_result.request_id == self._active_replication[0].request_id
            ):
                self._active_replication[1].cancel()
            self._active_replication = (copy, self._spawn(self._replicate(copy)))
        if (
            save
            and not self.active_save
            and not (stock.save_result and stock.save_result.request_id == save.request_id)
        ):
            self.active_save = (save, self._spawn(self._save(save)))
        if directive.rescue and directive.rescue != self._last_rescue:
            self._last_rescue = directive.rescue
            self._spawn(self._write_rescue(directive.rescue))
        for tenant in list(self._sessions.values()):
            if slot := tenant.next_buffer_to_allocate():
                self._spawn(self._allocate(tenant, slot))
            tenant.grant_free_buffers()
            tenant.send_plan(directive, self.active_save and self.active_save[0].key)
        self._send_report()

    def _send_report(self) -> None:
        tenants = list(self._sessions.values())
        is_open = len(tenants) == self._spec.local_world_size
        seen = [tenant.last_reported_key for tenant in tenants if tenant.last_reported_key]
        oldest = min(seen) if is_open and len(seen) == len(tenants) else None
        calls = [tenant.barrier_reached for tenant in tenants if tenant.barrier_reached]
        is_held = is_open and len(calls) == len(tenants) and min(calls)[0] == max(calls)[0]
        is_parked = is_open and all(tenant.is_ready_to_stop for tenant in tenants)
        stock = replace(
            self._snapshot_report,
            # While the ranks run, a step is news only once they all have it.
            held=tuple(
                h
                for h in self.buffer_pool.held_snapshots()
                if not (oldest and h.key > oldest and h.own_ranks)
            ),
            is_open=is_open,
            is_checksumming=bool(self._pending_checksums) and not is_open,
            last_reported_key=oldest,
            buffers_per_rank=min(
                (max(1, t.budget.buffers_per_rank) for t in tenants if t.budget), default=None
            ),
            snapshot_every=max((tenant.snapshot_every for tenant in tenants), default=1),
            barrier_reached=max(calls) if is_held else None,
            is_ready_to_stop=is_parked and not self._pending_checksums,
        )
        if stock != self._last_sent_report:
            self._last_sent_report = stock
            self._client.emit(events.SnapshotsChanged(stock))

    def _warn(self, kind: str, text: str) -> None:
        self._client.emit(events.FaultDetected(Finding(kind, FaultDomain.NONE, text)))
