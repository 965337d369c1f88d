"""Asks the workers where they stand, and saves their stacks before a hang is ended."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from elasticd.agent.core import events
from elasticd.agent.core.actions import Inspect
from elasticd.agent.health import processes
from elasticd.agent.health.processes import spy, spy_on_children
from elasticd.agent.offload import in_thread
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers.crew import Crew
from elasticd.agent.workers.logs import STACKS, Logs
from elasticd.agent.workers.worker import Worker

_SAMPLE_S = 600.0
_SAVE_S = 1.0
_SPY_S = processes.SPY_S + 1


class Inspector:
    def __init__(
        self,
        spec: JobSpec,
        crew: Crew,
        logs: Logs,
        gpu_is_busy: Callable[[int], bool | None],
        emit: Callable[[events.Event], None],
    ) -> None:
        self._spec = spec
        self._crew = crew
        self._logs = logs
        self._gpu_is_busy = gpu_is_busy
        self._emit = emit
        self._sampling = False

    async def inspect(self, order: Inspect) -> None:
        workers = [worker for worker in self._crew.live if worker.place.rank in order.ranks]
        for worker in workers:
            worker.look(deep=worker.place.rank in order.deep)
        await self._sample(workers)

    async def examine(self, number: int) -> None:
        workers = self._crew.live
        await asyncio.gather(*map(self._save, workers))
        await self._sample(workers)
        self._emit(events.Examined(number))

    async def stacks(self) -> list[dict[str, Any]]:
        return await asyncio.gather(*(self._stack(worker, None) for worker in self._crew.live))

    async def _sample(self, workers: Sequence[Worker]) -> None:
        if self._sampling or not workers:  # reading /proc can block behind a stuck process
            return
        self._sampling = True
        pids = {worker.place.rank: worker.pid for worker in workers if worker.pid}

        def sample_all() -> list[events.WorkerSampled]:
            try:
                return processes.sample(pids)
            finally:
                self._sampling = False

        try:
            samples = await in_thread(sample_all, _SAMPLE_S, "reading /proc")
        except TimeoutError:
            return
        has_probe = self._spec.command.is_python
        for worker, sample in zip(workers, samples, strict=True):
            if not worker.exit:
                busy = self._gpu_is_busy(worker.place.local_rank)
                self._emit(replace(sample, gpu_busy=busy, has_probe=has_probe))

    async def _save(self, worker: Worker) -> None:
        folder = self._logs.folder(worker.place)
        stack = await self._stack(worker, folder / "flight-record.json")

        def write() -> None:
            if stack["source"] != "probe":
                _ask_nccl_to_dump(worker.assignment.env, worker.place.rank)
            (folder / STACKS).write_text(json.dumps(stack))

        with contextlib.suppress(OSError):
            await in_thread(write, _SAVE_S, "saving a stack")

    async def _stack(self, worker: Worker, record_file: Path | None) -> dict[str, Any]:
        rank, pid, looked = worker.place.rank, worker.pid, await worker.ask(record_file)
        threads, source = (looked.threads, "probe") if looked else ([], None)
        problem = None if looked else "its probe does not answer"
        if pid and not looked:
            try:
                threads, source = await in_thread(lambda: spy(pid), _SPY_S, "py-spy"), "py-spy"
            except OSError as error:
                problem = f"{problem}, and py-spy cannot read it ({error})"
            if threads and not worker.exit:
                self._emit(events.WorkerLocated(rank, processes.place_of(threads[0]["frames"])))
        elif pid and looked and not looked.waiting:  # it may be waiting for its data loader
            with contextlib.suppress(TimeoutError):
                threads += await in_thread(lambda: spy_on_children(pid), _SPY_S, "py-spy")
        who = {"rank": rank, "node": self._spec.cluster.node_name, "pid": pid}
        return {**who, "source": source, "problem": problem, "threads": threads}


def _ask_nccl_to_dump(env: dict[str, str], rank: int) -> None:
    """NCCL's own thread needs no GIL to write the flight record."""
    if prefix := env.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE"):
        with contextlib.suppress(OSError):
            pipe = os.open(f"{prefix}{rank}.pipe", os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as file:
                file.write(b"1\n")
