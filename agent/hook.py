"""Runs the operator's command once for each incident, on the node that can act on it."""

import asyncio
import contextlib
import json
import logging
import time
from collections import deque

from elasticd.agent.core.actions import Note
from elasticd.agent.core.roster import MAX_NODES
from elasticd.agent.health.monitor import Monitor
from elasticd.agent.offload import happens
from elasticd.agent.workers.crew import Crew
from elasticd.agent.workers.process import run_command
from elasticd.agent.workers.worker import Services

log = logging.getLogger(__name__)

_RUN_S, _WORKERS_GONE_S, _AT_EXIT_S = 300.0, 30.0, 30.0
_MAX_WAITING = 2 * MAX_NODES  # all nodes can be lost at once
_OWN_VARIABLES = ("cause", "node", "action", "gpu")


class Hook:
    def __init__(self, services: Services, crew: Crew, monitor: Monitor) -> None:
        self._services = services
        self._crew = crew
        self._monitor = monitor
        self.command = services.spec.on_incident
        self._waiting: deque[Note] = deque(maxlen=_MAX_WAITING)
        self._task: asyncio.Task[None] | None = None

    def hear(self, note: Note, leads: bool) -> None:
        """The blamed node runs it, or the leader if that node is lost or there is none."""
        spec, node = self._services.spec, note.details.get("node")
        if note.type != "incident" or note.is_history or self.command is None:
            return
        is_gone = node is None or note.details.get("cause") == "node_lost"
        if leads if is_gone else node == spec.cluster.node_name:
            self._waiting.append(note)
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._run_all(self.command))

    async def finish(self) -> None:
        """Waits for the remaining incidents, as long as the command keeps getting through them."""
        deadline = time.monotonic() + _RUN_S
        while self._task and not self._task.done():
            waiting = len(self._waiting)
            await asyncio.wait([self._task], timeout=_AT_EXIT_S)
            if len(self._waiting) == waiting or time.monotonic() > deadline:
                break
        if self._waiting:
            log.warning(
                "--on-incident is too slow, and was not run for the last %d incidents: "
                "`elasticctl events` lists them",
                len(self._waiting),
            )

    async def _run_all(self, command: str) -> None:
        while self._waiting:
            note = self._waiting.popleft()
            async with contextlib.AsyncExitStack() as stack:
                if note.details.get("gpu") and note.details.get("action") == "quarantine":
                    for worker in self._crew.workers:
                        await happens(worker.gone, _WORKERS_GONE_S)
                    await stack.enter_async_context(self._monitor.letting_go())
                await self._run(command, note)

    async def _run(self, command: str, note: Note) -> None:
        services = self._services
        incident = {"time": note.time, "type": note.type, "generation": note.generation}
        env = {
            **services.spec.env,
            **{f"ELASTICD_{k.upper()}": str(note.details.get(k) or "") for k in _OWN_VARIABLES},
            "ELASTICD_INCIDENT": json.dumps(incident | note.details),
            "ELASTICD_STATE_DIR": str(services.logs.root.parent),
        }
        routes = services.logs.helper_routes("hook")
        if problem := await run_command(services.switchboard, command, env, routes, _RUN_S):
            log.warning("--on-incident %s", problem)
