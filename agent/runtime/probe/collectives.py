"""Follows this rank's collectives for the probe, and answers the agent's questions about them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from typing import Any

from .. import torch_private
from ..ipc import worker_messages
from ..ipc.connection import IpcConnection
from . import flight_recorder, stacks, wait_sampler

_PROGRESS_INTERVAL_S = 0.25


class CollectiveMonitor:
    def __init__(self, agent: IpcConnection, paces: bool, main: int) -> None:
        self._agent = agent
        self.main_thread_id = main
        self._wait_sampler = wait_sampler.WaitSampler(time.monotonic()) if paces else None
        self._counters: dict[tuple[str, str], tuple[int, int]] = {}
        self._last_reported: tuple[object, int] = ({}, 0)
        self._reported_at = -math.inf
        self._has_completed_any = False
        self._cached_group_states: tuple[object, list[dict[str, Any]], bool] = (None, [], False)
        self.is_sampling = False

    def sample(self, now: float) -> worker_messages.BusyShareSample | None:
        """It runs 40 times a second, so it makes no system call."""
        before, self._counters = self._counters, torch_private.collective_counters()
        if not (self._wait_sampler and self.is_sampling):
            return None
        inside = self._has_pending_collective() and stacks.may_be_waiting(self.main_thread_id)
        return self._wait_sampler.sample(now, inside, self._counters != before)

    def report_progress(self, now: float, force: bool) -> None:
        if (
            self._has_completed_any
            and not force
            and now < self._reported_at + _PROGRESS_INTERVAL_S * 0.9
        ):
            return
        state = (self._counters, torch_private.total_operation_count())
        if state == self._last_reported:
            return
        self._last_reported, self._reported_at = state, now
        self._has_completed_any = any(completed >= 0 for _, completed in self._counters.values())
        self._agent.try_send(
            worker_messages.CollectiveProgress(self._has_completed_any or not self._counters)
        )
        on_device = any(backend == "nccl" for backend, _ in self._counters)
        self.is_sampling = bool(self._wait_sampler and self._counters and not on_device)
        is_timed = self._wait_sampler and on_device and _is_nccl_timing_enabled()
        if (
            is_timed
            and self._wait_sampler
            and (paced := self._wait_sampler.read_device_timing(now))
        ):
            self._agent.try_send(paced)

    def handle_request(self, look: worker_messages.ProbeRequest) -> None:
        threads = stacks.thread_stacks(self.main_thread_id)  # first: the others may soon be gone
        frames = threads[0]["frames"] if threads else []
        if look.read_flight_recorder and (
            look.dump_path or self._cached_group_states[0] != self._last_reported
        ):
            records = torch_private.dump_flight_recorder(with_entries=True)
            entries = flight_recorder.extract_entries(records)
            groups = flight_recorder.group_states(torch_private.live_groups(), entries)
            pending = any(group["pending_seq_id"] is not None for group in groups)
            self._cached_group_states = (
                self._last_reported,
                groups,
                pending or flight_recorder.has_pending_p2p(entries),
            )
            if look.dump_path:
                with contextlib.suppress(OSError), open(look.dump_path, "w") as file:
                    file.write(json.dumps(records))
        _, groups, pending = self._cached_group_states
        waiting = (
            pending if look.read_flight_recorder else self._has_pending_collective()
        ) or stacks.is_in_c10d(frames)
        debugged = stacks.is_debugged(threads)
        shown = threads if look.request_id else threads[:1]
        blind = not self._counters and self._last_reported[1] > 100  # a few may be sends
        self._agent.send(
            worker_messages.ProbeResponse(
                look.request_id, waiting, debugged, look.read_flight_recorder, groups, shown, blind
            )
        )

    def _has_pending_collective(self) -> bool:
        return any(enqueued > completed for enqueued, completed in self._counters.values())


def _is_nccl_timing_enabled() -> bool:
    names = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
    return any(
        os.environ.get(name, "0").lower() in ("1", "y", "yes", "t", "true") for name in names
    )
