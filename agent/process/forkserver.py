"""The agent's side of the fork server: starts it, has it preload imports, and forks from it.

The fork server's own code is in `runtime/forkserver.py`.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from elasticd.agent.aio import PendingRequests, wait_for_event
from elasticd.agent.core.model import replace
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process import environment
from elasticd.agent.process.code_changes import CodeChangeDetector
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.preload_plan import PreloadPlan, SharedPreloadPlan
from elasticd.agent.process.process import ManagedProcess, ReaperLauncher
from elasticd.agent.runtime.ipc import framing, helper_messages, worker_messages
from elasticd.agent.runtime.ipc.helper_messages import (
    ForkServerPing,
    ForkServerResult,
    PreloadRequest,
)
from elasticd.agent.spec import JobSpec

log = logging.getLogger(__name__)

_LOG_NAME = "template"  # `logs/template.log` is a documented path
_STILL_IMPORTING = "the fork server is still importing"

_PRELOAD_TIMEOUT_S = 600.0
_PING_TIMEOUT_S = 10.0
# How long a restart waits for a fork server that is still importing.
_WORKER_WAIT_S = 0.5
# The same, if the fork server was ready and is only adding a late import. A cold worker would
# have to make that import too, after all the others.
_LATE_IMPORT_WAIT_S = 3.0
_HELPER_WAIT_S = 30.0
_MAX_BACKUPS_USED = 40  # later rejections make the fork server start again
_MAX_REJECTED_IMPORTS = 12  # of those that make it start again
_MAX_CRASHES = 3


class _ForkServerProcess(ManagedProcess):
    def __init__(self, ipc_server: IpcServer, on_crash: Callable[[], None]) -> None:
        super().__init__(ipc_server)
        self._on_crash = on_crash
        self._requests = PendingRequests[ForkServerResult]()
        self._unsent_request: framing.IpcMessage | None = None  # until the process connects

    async def request(
        self, message: PreloadRequest | ForkServerPing, timeout_s: float
    ) -> ForkServerResult | None:
        """Returns the fork server's reply, or None if it has exited or does not answer in time."""

        def send(request_id: int) -> None:
            numbered = replace(message, request_id=request_id)
            if self.primary_channel:
                self.send(numbered)
            else:
                self._unsent_request = numbered

        if self.exit_info:
            return None
        return await self._requests.request(send, timeout_s)

    async def fork(self, reaper_fd: int) -> None:
        self.send(helper_messages.ForkRequest(), [reaper_fd])

    def on_connect(self, channel: IpcChannel) -> None:
        if self._unsent_request and channel is self.primary_channel:
            channel.send(self._unsent_request)

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        if isinstance(message, ForkServerResult):
            self._requests.resolve(message.request_id, message)

    def on_exit(self, exit: helper_messages.ProcessExited) -> None:
        # Unlike the base class, do not kill the rest of the tree: the forked workers are in it.
        self._requests.abandon_all()
        self._on_crash()

    def retire(self) -> None:
        """Kills only the fork server. Its reaper exits once the workers that it forked have."""
        self._on_crash = lambda: None
        self.kill_root()


class ForkServer:
    """Keeps a fork server process in step with what the workers import, in the background.

    An import cannot be undone. If one turns out not to be preloadable, the process continues from
    a backup of itself. If that is too recent, a new process starts without that import.
    """

    def __init__(self, spec: JobSpec, ipc_server: IpcServer, logs: LogRouter) -> None:
        self._spec = spec
        self._ipc_server = ipc_server
        self._logs = logs
        self.code_changes = CodeChangeDetector()
        self._plan = _empty_plan(spec, job_modules=set())
        self._process: _ForkServerProcess | None = None
        self._retired_processes: list[_ForkServerProcess] = []
        self._loaded_request: PreloadRequest | None = None  # the last one that succeeded
        self._preload_task: asyncio.Task[None] | None = None
        self._request_lock = asyncio.Lock()  # the process handles one request at a time
        self._idle = asyncio.Event()
        self._idle.set()
        self._rejected_imports = 0
        self._backups_used = 0
        self._crashes = 0
        self._disabled_reason: str | None = None
        self._has_given_up = False  # a problem has disabled it, and not the job's settings
        self._not_ready_reason = "the job's imports are not known yet"
        if spec.cold:
            self._disabled_reason = "--cold was given"
        elif not spec.entrypoint.is_python:
            self._disabled_reason = "the command is not started through Python"

    @property
    def cold_reason(self) -> str | None:
        """Why a restart at this moment would be cold, or None if it would be warm."""
        if self._disabled_reason:
            return self._disabled_reason
        if self._loaded_request is None:
            return self._not_ready_reason
        return _STILL_IMPORTING if self.is_preloading else None

    @property
    def left_out(self) -> dict[str, str]:
        """The imports that are not preloaded, each with the reason."""
        return dict(self._plan.left_out)

    @property
    def is_preloading(self) -> bool:
        return not self._idle.is_set()

    def share_plan(self) -> dict[str, Any]:
        """Returns the preload plan for a spare node, or nothing until preloading has succeeded."""
        return msgspec.to_builtins(self._plan.to_shared()) if self._loaded_request else {}

    def adopt_plan(self, shared_plan: dict[str, Any]) -> None:
        """Preloads what another node's `share_plan` returned. An invalid plan is ignored."""
        with contextlib.suppress(msgspec.ValidationError):
            self._plan.add_shared(msgspec.convert(shared_plan, SharedPreloadPlan))
            self._schedule_preload()

    def handle_import_report(self, report: worker_messages.ImportReport) -> None:
        if report.problem:
            self._plan.left_out["a later import"] = f"could not be inspected ({report.problem})"
        self.code_changes.watch(report.job_files, is_job_code=True)
        self.code_changes.watch(report.installed_files)
        if self._plan.add_report(report):
            self._retire_process("the fork server is being rebuilt")
        self._schedule_preload()

    async def get_launcher(self, for_workers: bool = False) -> ReaperLauncher | None:
        """Returns a function that forks a reaper, or None if the process has to start cold."""
        if not for_workers:
            wait_s = _HELPER_WAIT_S
        elif self._loaded_request:
            wait_s = _LATE_IMPORT_WAIT_S
        else:
            wait_s = _WORKER_WAIT_S
        await wait_for_event(self._idle, wait_s)
        process = self._process
        if self.cold_reason or process is None:
            return None
        async with self._request_lock:
            reply = await process.request(ForkServerPing(), _PING_TIMEOUT_S)
        if reply is None and process is self._process:
            self._retire_process("the fork server did not answer")
            self._schedule_preload()
        if not await self.code_changes.check() or self.code_changes.changed_paths:
            return None
        return process.fork if process is self._process else None

    def reset(self, reason: str) -> None:
        """Discards the plan, since edited code may import other modules or patch them first."""
        self._retire_process(reason)
        self._rejected_imports = self._backups_used = 0
        self._plan = _empty_plan(self._spec, self._plan.job_modules)

    def try_again(self) -> None:
        """Ends a fall-back to cold starts, since its cause may have been a broken GPU."""
        if self._has_given_up:
            self._has_given_up = False
            self._disabled_reason = None
            self._not_ready_reason = "the fork server is being rebuilt"

    async def close(self) -> None:
        self._has_given_up = False
        self._disabled_reason = "the job has ended"
        if self._preload_task:
            self._preload_task.cancel()
        self._retire_process(self._disabled_reason)
        await asyncio.gather(*(process.kill() for process in self._retired_processes))

    def _needs_preload(self) -> bool:
        if self._disabled_reason or self._plan.is_empty:
            return False
        return self._loaded_request != self._plan.to_request()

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
            self._disable(f"the fork server cannot start: {error}")
        finally:
            self._idle.set()

    async def _preload(self, request: PreloadRequest) -> None:
        process = self._process or await self._start_process()
        result = await process.request(request, _PRELOAD_TIMEOUT_S)
        if process is not self._process:  # it was retired in the meantime
            return
        if result is None:
            self._disable(f"the fork server's imports took more than {_PRELOAD_TIMEOUT_S:.0f} s")
        elif not result.problem:
            self._loaded_request = request
            self.code_changes.watch(result.fingerprints or {})
        elif result.can_continue and self._backups_used < _MAX_BACKUPS_USED:
            self._backups_used += 1
            self._plan.left_out[result.module] = result.problem
            self.code_changes.watch(result.fingerprints or {})
        elif not result.module or self._rejected_imports >= 2 * _MAX_REJECTED_IMPORTS:
            self._disable(f"{result.module} {result.problem}".strip())
        else:
            self._rejected_imports += 1
            if not result.needs_reimport:
                self._plan.left_out[result.module] = result.problem
            # Each rejection repeats all imports. After too many, keep only the earlier ones.
            if self._rejected_imports >= _MAX_REJECTED_IMPORTS:
                self._plan.cutoff_module = result.module
            self._retire_process(_STILL_IMPORTING)

    async def _start_process(self) -> _ForkServerProcess:
        self._not_ready_reason = _STILL_IMPORTING
        self._process = process = _ForkServerProcess(self._ipc_server, self._handle_crash)
        argv = environment.worker_argv(self._spec.entrypoint, self._spec.entrypoint.args)
        routes = self._logs.helper_routes(_LOG_NAME, inherit_terminal=True)
        env = environment.job_variables(self._spec)
        # Remove rank variables inherited from the agent's launcher. Otherwise a module that calls
        # `os.environ.copy()` would seem to depend on the rank, and would not be preloaded.
        env = {name: value for name, value in env.items() if name not in self._plan.rank_variables}
        await process.start(argv, env, routes)
        return process

    def _handle_crash(self) -> None:
        self._crashes = 0 if self._loaded_request else self._crashes + 1
        self._retire_process("the fork server died")
        if self._crashes >= _MAX_CRASHES:
            self._disable(
                f"the fork server died {self._crashes} times while importing "
                f"(see logs/{_LOG_NAME}.log in the state directory)"
            )
        self._schedule_preload()

    def _disable(self, reason: str) -> None:
        log.warning("restarts will be cold: %s", reason)
        self._disabled_reason = reason
        self._has_given_up = True
        self._retire_process(reason)

    def _retire_process(self, reason: str) -> None:
        self._retired_processes = [
            process for process in self._retired_processes if not process.gone.is_set()
        ]
        if self._process:
            self._process.retire()
            self._retired_processes.append(self._process)
        self._process = None
        self._loaded_request = None
        self._not_ready_reason = reason


def _empty_plan(spec: JobSpec, job_modules: set[str]) -> PreloadPlan:
    return PreloadPlan(
        environment.rank_variable_names(spec),
        environment.rank_aliases(spec),
        job_modules=job_modules,
        has_gpu_per_rank=spec.virtual_local_rank,
    )
