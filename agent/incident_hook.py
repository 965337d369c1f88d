"""Runs the operator's command once for each incident, on the node that can act on it."""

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

_RUN_TIMEOUT_S, _WORKER_EXIT_TIMEOUT_S, _SHUTDOWN_WAIT_S = 300.0, 30.0, 30.0
_MAX_PENDING = 2 * MAX_NODES  # all nodes can be lost at once
_EXPORTED_DETAILS = ("cause", "node", "action", "gpu")


class IncidentHook:
    def __init__(self, services: WorkerContext, crew: WorkerGroup, monitor: HealthMonitor) -> None:
        self._context = services
        self._worker_group = crew
        self._health_monitor = monitor
        self.command = services.spec.on_incident
        self._pending: deque[IncidentEntry] = deque(maxlen=_MAX_PENDING)
        self._task: asyncio.Task[None] | None = None

    def on_log_event(self, note: LogEvent, is_leader: bool) -> None:
        """The blamed node runs it, or the leader if that node is lost or there is none."""
        spec, incident = self._context.spec, note.to_entry()
        if incident["type"] != "incident" or note.is_history or self.command is None:
            return
        node = incident["node"]
        is_gone = node is None or incident["cause"] == "node_lost"
        if is_leader if is_gone else node == spec.rendezvous.node_name:
            self._pending.append(incident)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._run_pending(self.command))

    async def finish(self) -> None:
        """Waits for the remaining incidents, as long as the command keeps getting through them."""
        deadline = time.monotonic() + _RUN_TIMEOUT_S
        while self._task and not self._task.done():
            waiting = len(self._pending)
            await asyncio.wait([self._task], timeout=_SHUTDOWN_WAIT_S)
            if len(self._pending) == waiting or time.monotonic() > deadline:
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
                if incident.get("gpu") and incident["action"] == "quarantine":
                    for worker in self._worker_group.workers:
                        await wait_for_event(worker.gone, _WORKER_EXIT_TIMEOUT_S)
                    await stack.enter_async_context(self._health_monitor.pause_nvml())
                await self._run(command, incident)

    async def _run(self, command: str, incident: IncidentEntry) -> None:
        services = self._context
        env = {
            **services.spec.env,
            **{f"ELASTICD_{k.upper()}": str(incident.get(k) or "") for k in _EXPORTED_DETAILS},
            "ELASTICD_INCIDENT": json.dumps(incident),
            "ELASTICD_STATE_DIR": str(services.logs.root.parent),
        }
        routes = services.logs.helper_routes("hook")
        if problem := await run_command(services.ipc_server, command, env, routes, _RUN_TIMEOUT_S):
            log.warning("--on-incident %s", problem)
