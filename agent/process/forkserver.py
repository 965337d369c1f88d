"""Warms the template (`guest/template.py`) in the background, and forks workers from it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from elasticd.agent.aio import wait_for_event
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process import environment
from elasticd.agent.process.code_changes import CodeChangeDetector
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.preload_plan import PreloadPlan, SharedPreloadPlan
from elasticd.agent.process.process import ManagedProcess, ReaperLauncher
from elasticd.agent.runtime.ipc import framing, helper_messages, worker_messages
from elasticd.agent.spec import JobSpec

log = logging.getLogger(__name__)

_PRELOAD_TIMEOUT_S = 600.0
_PING_TIMEOUT_S = 10.0
# A restart waits this long for a template that is busy. One that has been ready is only adding
# a late import, which a cold worker would have to make too, after all the others.
_WORKER_WAIT_S, _LATE_IMPORT_WAIT_S = 0.5, 3.0
_HELPER_WAIT_S = 30.0
_MAX_REJECTED_IMPORTS = 12
_MAX_CRASHES = 3


class _ForkServerProcess(ManagedProcess):
    def __init__(self, switchboard: IpcServer, on_gone: Callable[[], None]) -> None:
        super().__init__(switchboard)
        self._on_crash = on_gone
        self._response_ready = asyncio.Event()
        self._response: helper_messages.ForkServerResult | None = None
        self._pending_request: framing.IpcMessage | None = None

    async def request(
        self, question: framing.IpcMessage, timeout_s: float
    ) -> helper_messages.ForkServerResult | None:
        """Returns None if it died or did not answer."""
        self._response, self._pending_request = None, question
        self._response_ready.clear()
        if self.channels:
            self.send(question)
        if not self.gone.is_set():
            await wait_for_event(self._response_ready, timeout_s)
        return self._response

    async def fork(self, keeper_fd: int) -> None:
        self.send(helper_messages.ForkRequest(), [keeper_fd])

    def on_connect(self, channel: IpcChannel) -> None:
        if self._pending_request and channel is self.primary_channel:
            channel.send(self._pending_request)

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        if isinstance(message, helper_messages.ForkServerResult):
            self._response = message
            self._response_ready.set()

    def on_exit(self, exit: helper_messages.ProcessExited) -> None:
        # The workers' keepers are its children: its tree must not be killed with it.
        self._response_ready.set()
        self._on_crash()

    def retire(self) -> None:
        """Ends the template alone. Its keeper goes when the workers that it forked have."""
        self._on_crash = lambda: None
        self.kill_root()


class ForkServer:
    def __init__(self, spec: JobSpec, switchboard: IpcServer, logs: LogRouter) -> None:
        self._spec = spec
        self._ipc_server = switchboard
        self._logs = logs
        self.code_changes = CodeChangeDetector()
        self._plan = PreloadPlan(has_gpu_per_rank=spec.virtual_local_rank)
        self._process: _ForkServerProcess | None = None
        self._retired_processes: list[_ForkServerProcess] = []
        self._loaded_request: helper_messages.PreloadRequest | None = None
        self._preload_task: asyncio.Task[None] | None = None
        self._request_lock = asyncio.Lock()  # the template answers one question at a time
        self._idle = asyncio.Event()
        self._idle.set()
        self._rejected_imports = self._crashes = 0
        self._disabled_reason: str | None = None
        self._not_ready_reason = "the job's imports are not known yet"
        if spec.cold:
            self._disabled_reason = "--cold was given"
        elif not spec.entrypoint.is_python:
            self._disabled_reason = "the command is not started through Python"

    @property
    def cold_reason(self) -> str | None:
        """Why a restart at this moment would not be warm."""
        if self._loaded_request and self.is_preloading:
            return self._disabled_reason or "the template is warming up"
        return self._disabled_reason or (None if self._loaded_request else self._not_ready_reason)

    @property
    def left_out(self) -> dict[str, str]:
        return dict(self._plan.left_out)

    @property
    def is_preloading(self) -> bool:
        return not self._idle.is_set()

    def share_plan(self) -> dict[str, Any]:
        return msgspec.to_builtins(self._plan.to_shared()) if self._loaded_request else {}

    def adopt_plan(self, loan: dict[str, Any]) -> None:
        with contextlib.suppress(msgspec.ValidationError):
            self._plan.add_shared(msgspec.convert(loan, SharedPreloadPlan))
            self._schedule_preload()

    def handle_import_report(self, report: worker_messages.ImportReport) -> None:
        if report.problem:
            self._plan.left_out["a later import"] = f"could not be inspected ({report.problem})"
        self.code_changes.watch(report.job_files, is_job_code=True)
        self.code_changes.watch(report.installed_files)
        if self._plan.add_report(report):
            self._retire_process("the template is being rebuilt")
        self._schedule_preload()

    async def get_launcher(self, for_workers: bool = False) -> ReaperLauncher | None:
        """Returns what forks a process's keeper, unless the process has to start cold."""
        wait_s = _LATE_IMPORT_WAIT_S if self._loaded_request else _WORKER_WAIT_S
        await wait_for_event(self._idle, wait_s if for_workers else _HELPER_WAIT_S)
        instance = self._process
        if self.cold_reason or instance is None:
            return None
        async with self._request_lock:
            verdict = await instance.request(helper_messages.ForkServerPing(), _PING_TIMEOUT_S)
        if verdict is None and instance is self._process:
            self._retire_process("the template did not answer")
            self._schedule_preload()
        if not await self.code_changes.check() or self.code_changes.changed_paths:
            return None
        return instance.fork if instance is self._process else None

    def reset(self, reason: str) -> None:
        """Forgets the imports. Edited code may import other things, and change others first."""
        self._retire_process(reason)
        self._rejected_imports = 0
        old = self._plan
        self._plan = PreloadPlan(
            job_modules=old.job_modules, has_gpu_per_rank=self._spec.virtual_local_rank
        )

    async def close(self) -> None:
        self._disabled_reason = "the job has ended"
        if self._preload_task:
            self._preload_task.cancel()
        self._retire_process(self._disabled_reason)
        await asyncio.gather(*(instance.kill() for instance in self._retired_processes))

    def _needs_preload(self) -> bool:
        return not (
            self._disabled_reason
            or self._plan.is_empty
            or self._loaded_request == self._plan.to_request()
        )

    def _schedule_preload(self) -> None:
        if self._needs_preload() and (self._preload_task is None or self._preload_task.done()):
            self._idle.clear()
            self._preload_task = asyncio.create_task(self._preload_loop())

    async def _preload_loop(self) -> None:
        try:
            while self._needs_preload():
                async with self._request_lock:
                    await self._preload(self._plan.to_request())
        except OSError as error:
            self._disable(f"the template cannot start: {error}")
        finally:
            self._idle.set()

    async def _preload(self, order: helper_messages.PreloadRequest) -> None:
        instance = self._process or await self._start_process()
        verdict = await instance.request(order, _PRELOAD_TIMEOUT_S)
        if instance is not self._process:
            return
        if verdict is None:
            self._disable(f"the template's imports took more than {_PRELOAD_TIMEOUT_S:.0f} s")
        elif not verdict.problem:
            self._loaded_request = order
            self.code_changes.watch(verdict.fingerprints or {})
        elif not verdict.module or self._rejected_imports >= 2 * _MAX_REJECTED_IMPORTS:
            self._disable(f"{verdict.module} {verdict.problem}".strip())
        else:
            # An import cannot be undone, so start again without it.
            self._rejected_imports += 1
            if verdict.problem != helper_messages.NEEDS_REIMPORT:
                self._plan.left_out[verdict.module] = verdict.problem
            if (
                self._rejected_imports >= _MAX_REJECTED_IMPORTS
            ):  # make do with the imports before it
                self._plan.cutoff_module = verdict.module
            self._retire_process("the template is warming up")

    async def _start_process(self) -> _ForkServerProcess:
        self._not_ready_reason = "the template is warming up"
        self._process = instance = _ForkServerProcess(self._ipc_server, self._handle_crash)
        argv = environment.worker_argv(self._spec.entrypoint, self._spec.entrypoint.args)
        routes = self._logs.helper_routes("template", inherit_terminal=True)
        env = environment.job_variables(self._spec)
        # The agent may have them from its own launcher, and a copy of them all would be a read.
        env = {name: value for name, value in env.items() if name not in environment.RANK_VARIABLES}
        await instance.start(argv, env, routes)
        return instance

    def _handle_crash(self) -> None:
        self._crashes = 0 if self._loaded_request else self._crashes + 1
        self._retire_process("the template died")
        if self._crashes >= _MAX_CRASHES:
            self._disable(f"the template died {self._crashes} times while importing")
        self._schedule_preload()

    def _disable(self, reason: str) -> None:
        log.warning("restarts will be cold: %s", reason)
        self._disabled_reason = reason
        self._retire_process(reason)

    def _retire_process(self, reason: str) -> None:
        self._retired_processes = [
            instance for instance in self._retired_processes if not instance.gone.is_set()
        ]
        if self._process:
            self._process.retire()
            self._retired_processes.append(self._process)
        self._process = self._loaded_request = None
        self._not_ready_reason = reason
