"""Warms the template (`guest/template.py`) in the background, and forks workers from it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter, ValidationError

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.guest import wire
from elasticd.agent.offload import happens
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import environment
from elasticd.agent.workers.code_changes import CodeChanges
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.preload import Loan, Plan
from elasticd.agent.workers.process import Launcher, Process

log = logging.getLogger(__name__)

_PRELOAD_S = 600.0
_CHECK_S = 10.0
# A restart waits this long for a template that is busy. One that has been ready is only adding
# a late import, which a cold worker would have to make too, after all the others.
_WAIT_S, _WAIT_FOR_ADDITION_S = 0.5, 3.0
_HELPER_WAIT_S = 30.0
_MAX_SETBACKS = 12
_MAX_DEATHS = 3
_LOAN = TypeAdapter(Loan)


class _Instance(Process):
    def __init__(self, switchboard: Switchboard, on_gone: Callable[[], None]) -> None:
        super().__init__(switchboard)
        self._when_gone = on_gone
        self._answered = asyncio.Event()
        self._answer: wire.Verdict | None = None
        self._question: wire.Message | None = None

    async def ask(self, question: wire.Message, timeout_s: float) -> wire.Verdict | None:
        """Returns None if it died or did not answer."""
        self._answer, self._question = None, question
        self._answered.clear()
        if self.channels:
            self.send(question)
        if not self.gone.is_set():
            await happens(self._answered, timeout_s)
        return self._answer

    async def fork(self, keeper_fd: int) -> None:
        self.send(wire.Fork(), [keeper_fd])

    def on_connect(self, channel: Channel) -> None:
        if self._question and channel is self.line:
            channel.send(self._question)

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        if isinstance(message, wire.Verdict):
            self._answer = message
            self._answered.set()

    def on_exit(self, exit: wire.Exited) -> None:
        # The workers' keepers are its children: its tree must not be killed with it.
        self._answered.set()
        self._when_gone()

    def retire(self) -> None:
        """Ends the template alone. Its keeper goes when the workers that it forked have."""
        self._when_gone = lambda: None
        self.kill_root()


class Template:
    def __init__(self, spec: JobSpec, switchboard: Switchboard, logs: Logs) -> None:
        self._spec = spec
        self._switchboard = switchboard
        self._logs = logs
        self.code = CodeChanges()
        self._plan = Plan(gpu_by_rank=spec.virtual_local_rank)
        self._instance: _Instance | None = None
        self._retired: list[_Instance] = []
        self._loaded: wire.Preload | None = None
        self._warming: asyncio.Task[None] | None = None
        self._busy = asyncio.Lock()  # the template answers one question at a time
        self._settled = asyncio.Event()
        self._settled.set()
        self._setbacks = self._deaths = 0
        self._never: str | None = None
        self._not_yet = "the job's imports are not known yet"
        if spec.cold:
            self._never = "--cold was given"
        elif not spec.command.is_python:
            self._never = "the command is not started through Python"

    @property
    def cold_reason(self) -> str | None:
        """Why a restart at this moment would not be warm."""
        if self._loaded and self.is_warming:
            return self._never or "the template is warming up"
        return self._never or (None if self._loaded else self._not_yet)

    @property
    def left_out(self) -> dict[str, str]:
        return dict(self._plan.left_out)

    @property
    def is_warming(self) -> bool:
        return not self._settled.is_set()

    def lend(self) -> dict[str, Any]:
        return asdict(self._plan.lend()) if self._loaded else {}

    def borrow(self, loan: dict[str, Any]) -> None:
        with contextlib.suppress(ValidationError):
            self._plan.borrow(_LOAN.validate_python(loan))
            self._warm()

    def learn(self, report: wire.Imported) -> None:
        if report.problem:
            self._plan.left_out["a later import"] = f"could not be inspected ({report.problem})"
        self.code.watch(report.own_files, are_own=True)
        self.code.watch(report.installed_files)
        if self._plan.learn(report):
            self._retire("the template is being rebuilt")
        self._warm()

    async def launcher(self, for_workers: bool = False) -> Launcher | None:
        """Returns what forks a process's keeper, unless the process has to start cold."""
        wait_s = _WAIT_FOR_ADDITION_S if self._loaded else _WAIT_S
        await happens(self._settled, wait_s if for_workers else _HELPER_WAIT_S)
        instance = self._instance
        if self.cold_reason or instance is None:
            return None
        async with self._busy:
            verdict = await instance.ask(wire.Check(), _CHECK_S)
        if verdict is None and instance is self._instance:
            self._retire("the template did not answer")
            self._warm()
        if not await self.code.check() or self.code.paths:
            return None
        return instance.fork if instance is self._instance else None

    def start_over(self, reason: str) -> None:
        """Forgets the imports. Edited code may import other things, and change others first."""
        self._retire(reason)
        self._setbacks = 0
        old = self._plan
        self._plan = Plan(own_modules=old.own_modules, gpu_by_rank=self._spec.virtual_local_rank)

    async def close(self) -> None:
        self._never = "the job has ended"
        if self._warming:
            self._warming.cancel()
        self._retire(self._never)
        await asyncio.gather(*(instance.kill() for instance in self._retired))

    def _is_behind(self) -> bool:
        return not (self._never or self._plan.is_empty or self._loaded == self._plan.order())

    def _warm(self) -> None:
        if self._is_behind() and (self._warming is None or self._warming.done()):
            self._settled.clear()
            self._warming = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        try:
            while self._is_behind():
                async with self._busy:
                    await self._preload(self._plan.order())
        except OSError as error:
            self._give_up(f"the template cannot start: {error}")
        finally:
            self._settled.set()

    async def _preload(self, order: wire.Preload) -> None:
        instance = self._instance or await self._start()
        verdict = await instance.ask(order, _PRELOAD_S)
        if instance is not self._instance:
            return
        if verdict is None:
            self._give_up(f"the template's imports took more than {_PRELOAD_S:.0f} s")
        elif not verdict.problem:
            self._loaded = order
            self.code.watch(verdict.files or {})
        elif not verdict.module or self._setbacks >= 2 * _MAX_SETBACKS:
            self._give_up(f"{verdict.module} {verdict.problem}".strip())
        else:
            # An import cannot be undone, so start again without it.
            self._setbacks += 1
            if verdict.problem != wire.IMPORT_AGAIN:
                self._plan.left_out[verdict.module] = verdict.problem
            if self._setbacks >= _MAX_SETBACKS:  # make do with the imports before it
                self._plan.last = verdict.module
            self._retire("the template is warming up")

    async def _start(self) -> _Instance:
        self._not_yet = "the template is warming up"
        self._instance = instance = _Instance(self._switchboard, self._died)
        argv = environment.argv(self._spec.command, self._spec.command.args)
        routes = self._logs.helper_routes("template", like_a_worker=True)
        env = environment.job_variables(self._spec)
        # The agent may have them from its own launcher, and a copy of them all would be a read.
        env = {name: value for name, value in env.items() if name not in environment.RANK_VARIABLES}
        await instance.start(argv, env, routes)
        return instance

    def _died(self) -> None:
        self._deaths = 0 if self._loaded else self._deaths + 1
        self._retire("the template died")
        if self._deaths >= _MAX_DEATHS:
            self._give_up(f"the template died {self._deaths} times while importing")
        self._warm()

    def _give_up(self, reason: str) -> None:
        log.warning("restarts will be cold: %s", reason)
        self._never = reason
        self._retire(reason)

    def _retire(self, reason: str) -> None:
        self._retired = [instance for instance in self._retired if not instance.gone.is_set()]
        if self._instance:
            self._instance.retire()
            self._retired.append(self._instance)
        self._instance = self._loaded = None
        self._not_yet = reason
