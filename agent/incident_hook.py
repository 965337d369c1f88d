"""Runs the `--on-incident` command once for each incident, on the node that can act on it."""

import asyncio
import contextlib
import json
import logging
import time
from collections import deque

from elasticd.agent.aio import wait_for_event
from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.controller.node_tracker import MAX_NODES
from elasticd.agent.core.journal_events import IncidentEntry
from elasticd.agent.health.monitor import HealthMonitor
from elasticd.agent.process.process import run_command
from elasticd.agent.workers.worker import WorkerContext
from elasticd.agent.workers.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_RUN_TIMEOUT_S = 300.0
_WORKER_EXIT_TIMEOUT_S = 30.0
_SHUTDOWN_WAIT_S = 30.0
_MAX_PENDING = 2 * MAX_NODES  # all nodes can be lost at once
_FAULT_CAUSES = ("gpu_fault", "node_fault")
_EXPORTED_KEYS = ("cause", "node", "action", "gpu")


class IncidentHook:
    def __init__(
        self, context: WorkerContext, worker_group: WorkerGroup, health_monitor: HealthMonitor
    ) -> None:
        self._context = context
        self._worker_group = worker_group
        self._health_monitor = health_monitor
        self._command = context.spec.on_incident
        self._pending: deque[IncidentEntry] = deque(maxlen=_MAX_PENDING)
        self._task: asyncio.Task[None] | None = None

    def set_command(self, command: str | None) -> None:
        self._command = command

    def on_log_event(self, event: LogEvent, is_leader: bool) -> None:
        """Queues the command on the faulty node, or on the leader if that is lost or unknown."""
        entry = event.to_entry()
        if entry["type"] != "incident" or event.is_history or self._command is None:
            return
        if entry["node"] is None or entry["cause"] == "node_lost":
            runs_here = is_leader
        else:
            runs_here = entry["node"] == self._context.spec.rendezvous.node_name
        if runs_here:
            self._pending.append(entry)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._run_pending(self._command))

    async def finish(self) -> None:
        """Waits for the queued incidents, for as long as the queue keeps getting shorter."""
        deadline = time.monotonic() + _RUN_TIMEOUT_S
        while self._task and not self._task.done():
            count_before = len(self._pending)
            await asyncio.wait([self._task], timeout=_SHUTDOWN_WAIT_S)
            if len(self._pending) == count_before or time.monotonic() > deadline:
                break
        if self._pending:
            log.warning(
                "--on-incident is too slow, and was not run for the last %d incidents: "
                "`elasticctl events` lists them",
                len(self._pending),
            )

    async def _run_pending(self, command: str) -> None:
        while self._pending:
            incident = self._pending.popleft()
            async with contextlib.AsyncExitStack() as stack:
                if incident["cause"] in _FAULT_CAUSES and incident["action"] == "quarantine":
                    # The command may reset the GPU, which fails while any process has it open.
                    for worker in self._worker_group.workers:
                        await wait_for_event(worker.gone, _WORKER_EXIT_TIMEOUT_S)
                    await stack.enter_async_context(self._health_monitor.keep_gpus_closed())
                await self._run(command, incident)

    async def _run(self, command: str, incident: IncidentEntry) -> None:
        context = self._context
        env = {
            **context.spec.env,
            **{f"ELASTICD_{key.upper()}": str(incident.get(key) or "") for key in _EXPORTED_KEYS},
            "ELASTICD_MACHINE": incident.get("machine") or incident["node"] or "",
            "ELASTICD_INCIDENT": json.dumps(incident),
            "ELASTICD_STATE_DIR": str(context.logs.root.parent),
        }
        routes = context.logs.helper_routes("hook")
        if problem := await run_command(context.ipc_server, command, env, routes, _RUN_TIMEOUT_S):
            log.warning("--on-incident %s", problem)
