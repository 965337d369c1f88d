"""Samples the workers for hang detection, and collects or saves their stacks."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core import events
from elasticd.agent.core.actions import SampleWorkers
from elasticd.agent.core.model import replace
from elasticd.agent.logs.router import STACKS_FILE, LogRouter
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import process_stats
from elasticd.agent.workers.worker import Worker
from elasticd.agent.workers.worker_group import WorkerGroup

_SAMPLE_TIMEOUT_S = 600.0
_SAVE_TIMEOUT_S = 1.0
_PY_SPY_TIMEOUT_S = process_stats.PY_SPY_TIMEOUT_S + 1


class WorkerInspector:
    def __init__(
        self,
        spec: JobSpec,
        worker_group: WorkerGroup,
        logs: LogRouter,
        is_gpu_busy: Callable[[int], bool | None],
        emit: Callable[[events.Event], None],
    ) -> None:
        self._spec = spec
        self._worker_group = worker_group
        self._logs = logs
        self._is_gpu_busy = is_gpu_busy
        self._emit = emit
        self._is_sampling = False

    async def sample_workers(self, action: SampleWorkers) -> None:
        workers = [
            worker
            for worker in self._worker_group.live_workers
            if worker.rank_info.rank in action.ranks
        ]
        for worker in workers:
            needs_entries = worker.rank_info.rank in action.flight_recorder_ranks
            worker.poll_probe(read_flight_recorder=needs_entries)
        await self._sample_processes(workers)

    async def dump_stacks(self, number: int) -> None:
        """Saves each worker's stacks and flight recorder to its log directory before a kill."""
        workers = self._worker_group.live_workers
        await asyncio.gather(*map(self._save_stack, workers))
        await self._sample_processes(workers)
        self._emit(events.StacksDumped(number))

    async def collect_stacks(self) -> list[dict[str, Any]]:
        return await asyncio.gather(
            *(self._collect_stack(worker, None) for worker in self._worker_group.live_workers)
        )

    async def _sample_processes(self, workers: Sequence[Worker]) -> None:
        # A read of /proc can block on a stuck process, so never start a second one beside it.
        if self._is_sampling or not workers:
            return
        self._is_sampling = True
        pids = {worker.rank_info.rank: worker.pid for worker in workers if worker.pid}

        def sample_all() -> list[events.WorkerSampled]:
            try:
                return process_stats.sample_process_trees(pids)
            finally:
                self._is_sampling = False

        try:
            samples = await run_in_thread(sample_all, _SAMPLE_TIMEOUT_S, "reading /proc")
        except TimeoutError:
            return
        has_probe = self._spec.entrypoint.is_python
        for worker, sample in zip(workers, samples, strict=True):
            if not worker.exit_info:
                busy = self._is_gpu_busy(worker.rank_info.local_rank)
                self._emit(replace(sample, gpu_busy=busy, has_probe=has_probe))

    async def _save_stack(self, worker: Worker) -> None:
        directory = self._logs.rank_dir(worker.rank_info)
        stack = await self._collect_stack(worker, directory / "flight-record.json")

        def write() -> None:
            (directory / STACKS_FILE).write_text(json.dumps(stack))

        with contextlib.suppress(OSError):
            await run_in_thread(write, _SAVE_TIMEOUT_S, "saving a stack")

    async def _collect_stack(self, worker: Worker, dump_path: Path | None) -> dict[str, Any]:
        """Reads a worker's stacks through its probe, or with py-spy if the probe is silent."""
        rank = worker.rank_info.rank
        pid = worker.pid
        response = await worker.request_stacks(dump_path)
        threads: list[dict[str, Any]] = []
        source = None
        problem = None if response else "its probe does not answer"
        if response:
            threads = response.threads
            source = "probe"
            if pid and not response.is_waiting:  # the worker may be waiting for its data loader
                try:
                    threads += await _run_py_spy(process_stats.read_child_stacks, pid)
                except TimeoutError as error:
                    threads.append(process_stats.unreadable_thread("child processes", error))
        elif pid:
            try:
                threads = await _run_py_spy(process_stats.read_stacks, pid)
                source = "py-spy"
            except OSError as error:
                problem = f"{problem}, and py-spy cannot read it ({error})"
            if threads and not worker.exit_info:
                location = process_stats.source_location(threads[0]["frames"])
                self._emit(events.WorkerStackRead(rank, location))
        return {
            "rank": rank,
            "node": self._spec.rendezvous.node_name,
            "pid": pid,
            "source": source,
            "problem": problem,
            "threads": threads,
        }


async def _run_py_spy(
    read: Callable[[int], list[dict[str, Any]]], pid: int
) -> list[dict[str, Any]]:
    return await run_in_thread(lambda: read(pid), _PY_SPY_TIMEOUT_S, "py-spy")
