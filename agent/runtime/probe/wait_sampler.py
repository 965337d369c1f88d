"""Measures the busy share: the share of its time that this rank spends outside collectives."""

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
_PAUSE_GAPS = 4  # a gap this many times the usual one is a pause, as for an evaluation
# The windows after which to look for sends and receives. The first look is cheap, because the
# flight recorder has few entries then.
_P2P_CHECK_WINDOWS = (1, 64, 4096)
_MAX_GROUPS = 8
_DEVICE_READ_INTERVAL_S = 15.0  # each read takes about 0.1 s


class BusyShareWindow:
    """Estimates the busy share from frequent samples of whether a collective is pending.

    Sampling is needed because gloo's flight recorder has no completion times. A gap is the time
    between two samples that showed progress.
    """

    def __init__(self, now: float) -> None:
        self._progress_at = now
        self._previous_max_gap_s = 0.0
        self._started_at = now
        self._max_gap_s = 0.0
        self._samples = self._busy_samples = 0

    def add(self, now: float, is_waiting: bool, has_progressed: bool) -> float | None:
        """Adds a sample, and returns the busy share if it ends a window that had no pause."""
        self._samples += 1
        self._busy_samples += not is_waiting
        if not has_progressed:
            return None
        self._max_gap_s = max(self._max_gap_s, now - self._progress_at)
        self._progress_at = now
        usual_gap_s = min(self._max_gap_s, self._previous_max_gap_s)
        if now - self._started_at < max(_MIN_WINDOW_S, _MIN_GAPS_PER_WINDOW * usual_gap_s):
            return None
        had_pause = self._max_gap_s > _PAUSE_GAPS * max(usual_gap_s, 2 * SAMPLE_INTERVAL_S)
        busy_share = self._busy_samples / self._samples
        self._previous_max_gap_s = self._max_gap_s
        self._started_at = now
        self._max_gap_s = 0.0
        self._samples = self._busy_samples = 0
        return None if had_pause else busy_share


class WaitSampler:
    """Produces `BusyShareSample` messages, by sampling on gloo and from device timing on NCCL."""

    def __init__(self, now: float) -> None:
        self._window = BusyShareWindow(now)
        self._read_at = now
        self._cpu_wait_s = _read_cpu_wait_s()
        self._operation_counts: dict[str, int] = {}
        self._p2p_groups: set[str] = set()
        self._window_count = 0

    def sample(
        self, now: float, is_waiting: bool, has_progressed: bool
    ) -> worker_messages.BusyShareSample | None:
        busy_share = self._window.add(now, is_waiting, has_progressed)
        if busy_share is None:
            return None
        self._window_count += 1
        if self._window_count in _P2P_CHECK_WINDOWS:
            self._p2p_groups |= flight_recorder.p2p_group_names(_read_entries())
        cpu_wait_s = _read_cpu_wait_s()
        cpu_wait_share = (cpu_wait_s - self._cpu_wait_s) / (now - self._read_at)
        self._cpu_wait_s = cpu_wait_s
        self._read_at = now
        return worker_messages.BusyShareSample(
            busy_share, cpu_wait_share, self._comparable_groups()
        )

    def read_device_timing(self, now: float) -> worker_messages.BusyShareSample | None:
        if now < self._read_at + _DEVICE_READ_INTERVAL_S:
            return None
        entries = _read_entries()
        self._p2p_groups |= flight_recorder.p2p_group_names(entries)
        since_ns = time.time_ns() - int((now - self._read_at) * 1e9)
        busy_share = flight_recorder.device_busy_share(entries, since_ns)
        self._read_at = now
        if busy_share is None:
            return None
        return worker_messages.BusyShareSample(busy_share, 0.0, self._comparable_groups())

    def _comparable_groups(self) -> list[str]:
        """Returns the groups used since the last call whose members all do the same work.

        Pipeline stages do different work. If any group carries sends and receives, that group and
        those that span all ranks are therefore left out.
        """
        groups = torch_private.live_groups()
        previous_counts = self._operation_counts
        self._operation_counts = {group.name: group.operation_count for group in groups}
        world_size = max((len(group.ranks) for group in groups), default=0)
        return [
            f"{group.name}@{group.ranks[0]}"
            for group in groups
            if group.operation_count != previous_counts.get(group.name, 0)
            and group.name not in self._p2p_groups
            and not (self._p2p_groups and len(group.ranks) == world_size)
        ][:_MAX_GROUPS]


def _read_entries() -> list[flight_recorder.RecorderEntry]:
    return flight_recorder.extract_entries(torch_private.dump_flight_recorder(with_entries=True))


def _read_cpu_wait_s() -> float:
    """Returns the total time for which the main thread has been runnable but had no CPU."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{os.getpid()}/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0
