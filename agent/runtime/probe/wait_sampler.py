"""Measures the share of its time that this rank spends outside collectives."""

from __future__ import annotations

import contextlib
import os
import time

from .. import torch_private
from ..ipc import worker_messages
from . import flight_recorder

SAMPLE_INTERVAL_S = 0.025
_MIN_WINDOW_S = 1.0
_MIN_GAPS_PER_WINDOW = 5
_PAUSE_GAPS = 4  # a gap of so many usual ones is a pause, as for an evaluation
_DEVICE_READ_INTERVAL_S = 15.0  # each takes a tenth of a second


class BusyShareWindow:
    """gloo's recorder has no completion times, so this looks often whether one is pending."""

    def __init__(self, now: float) -> None:
        self._progress_at = now
        self._previous_max_gap_s = 0.0
        self._started_at, self._max_gap_s = now, 0.0
        self._samples = self._busy_samples = 0

    def add(self, now: float, inside: bool, progressed: bool) -> tuple[float, float] | None:
        """At the end of a reading, returns the share outside and the reading's length."""
        self._samples += 1
        self._busy_samples += not inside
        if not progressed:
            return None
        self._max_gap_s, self._progress_at = max(self._max_gap_s, now - self._progress_at), now
        usual_s, length_s = min(self._max_gap_s, self._previous_max_gap_s), now - self._started_at
        if length_s < max(_MIN_WINDOW_S, _MIN_GAPS_PER_WINDOW * usual_s):
            return None
        had_pause = self._max_gap_s > _PAUSE_GAPS * max(usual_s, 2 * SAMPLE_INTERVAL_S)
        outside, self._previous_max_gap_s = self._busy_samples / self._samples, self._max_gap_s
        self._started_at, self._max_gap_s, self._samples, self._busy_samples = now, 0.0, 0, 0
        return None if had_pause else (outside, length_s)


class WaitSampler:
    def __init__(self, now: float) -> None:
        self._window = BusyShareWindow(now)
        self._read_at, self._cpu_wait_s = now, _read_cpu_wait_s()
        self._operation_counts: dict[str, int] = {}
        self._p2p_groups: set[str] = set()
        self._window_count = 0

    def sample(
        self, now: float, inside: bool, progressed: bool
    ) -> worker_messages.BusyShareSample | None:
        reading = self._window.add(now, inside, progressed)
        if reading is None:
            return None
        self._window_count += 1
        if self._window_count in (1, 64, 4096):  # the first is cheap, while the record is short
            self._p2p_groups |= flight_recorder.p2p_group_names(
                flight_recorder.extract_entries(torch_private.dump_flight_recorder(True))
            )
        return self._make_sample(now, reading[0])

    def read_device_timing(self, now: float) -> worker_messages.BusyShareSample | None:
        if now < self._read_at + _DEVICE_READ_INTERVAL_S:
            return None
        entries = flight_recorder.extract_entries(torch_private.dump_flight_recorder(True))
        self._p2p_groups |= flight_recorder.p2p_group_names(entries)
        outside = flight_recorder.device_busy_share(
            entries, time.time_ns() - int((now - self._read_at) * 1e9)
        )
        self._read_at = now
        return (
            None
            if outside is None
            else worker_messages.BusyShareSample(outside, 0.0, self._comparable_groups())
        )

    def _make_sample(self, now: float, outside: float) -> worker_messages.BusyShareSample:
        before_s, self._cpu_wait_s = self._cpu_wait_s, _read_cpu_wait_s()
        starved, self._read_at = (self._cpu_wait_s - before_s) / (now - self._read_at), now
        return worker_messages.BusyShareSample(outside, starved, self._comparable_groups())

    def _comparable_groups(self) -> list[str]:
        """The groups in use whose members do the same work. A pipeline's stages do not."""
        groups, before = torch_private.live_groups(), self._operation_counts
        self._operation_counts = {group.name: group.operation_count for group in groups}
        world = max((len(group.ranks) for group in groups), default=0)
        return [
            f"{group.name}@{group.ranks[0]}"
            for group in groups
            if group.operation_count != before.get(group.name, 0)
            and group.name not in self._p2p_groups
            and not (self._p2p_groups and len(group.ranks) == world)
        ][:8]


def _read_cpu_wait_s() -> float:
    """How long the main thread has waited for a CPU."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{os.getpid()}/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0
