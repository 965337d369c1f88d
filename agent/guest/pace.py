"""Measures the share of its time that this rank spends outside collectives."""

from __future__ import annotations

import contextlib
import os
import time

from . import flight, torch_private, wire

SAMPLE_S = 0.025
_READING_S = 1.0
_GAPS_A_READING = 5
_PAUSE_GAPS = 4  # a gap of so many usual ones is a pause, as for an evaluation
_DEVICE_READING_S = 15.0  # each takes a tenth of a second


class Sampler:
    """gloo's recorder has no completion times, so this looks often whether one is pending."""

    def __init__(self, now: float) -> None:
        self._progress_at = now
        self._last_gap_s = 0.0
        self._began_at, self._gap_s = now, 0.0
        self._samples = self._outside = 0

    def add(self, now: float, inside: bool, progressed: bool) -> tuple[float, float] | None:
        """At the end of a reading, returns the share outside and the reading's length."""
        self._samples += 1
        self._outside += not inside
        if not progressed:
            return None
        self._gap_s, self._progress_at = max(self._gap_s, now - self._progress_at), now
        usual_s, length_s = min(self._gap_s, self._last_gap_s), now - self._began_at
        if length_s < max(_READING_S, _GAPS_A_READING * usual_s):
            return None
        had_pause = self._gap_s > _PAUSE_GAPS * max(usual_s, 2 * SAMPLE_S)
        outside, self._last_gap_s = self._outside / self._samples, self._gap_s
        self._began_at, self._gap_s, self._samples, self._outside = now, 0.0, 0, 0
        return None if had_pause else (outside, length_s)


class Pacer:
    def __init__(self, now: float) -> None:
        self._sampler = Sampler(now)
        self._read_at, self._starved_s = now, _starved_s()
        self._operations: dict[str, int] = {}
        self._pipelined: set[str] = set()
        self._readings = 0

    def sample(self, now: float, inside: bool, progressed: bool) -> wire.Paced | None:
        reading = self._sampler.add(now, inside, progressed)
        if reading is None:
            return None
        self._readings += 1
        if self._readings in (1, 64, 4096):  # the first is cheap, while the record is short
            self._pipelined |= flight.pipelined(flight.entries_of(torch_private.records(True)))
        return self._report(now, reading[0])

    def read_device(self, now: float) -> wire.Paced | None:
        if now < self._read_at + _DEVICE_READING_S:
            return None
        entries = flight.entries_of(torch_private.records(True))
        self._pipelined |= flight.pipelined(entries)
        outside = flight.outside_share(entries, time.time_ns() - int((now - self._read_at) * 1e9))
        self._read_at = now
        return None if outside is None else wire.Paced(outside, 0.0, self._teams())

    def _report(self, now: float, outside: float) -> wire.Paced:
        before_s, self._starved_s = self._starved_s, _starved_s()
        starved, self._read_at = (self._starved_s - before_s) / (now - self._read_at), now
        return wire.Paced(outside, starved, self._teams())

    def _teams(self) -> list[str]:
        """The groups in use whose members do the same work. A pipeline's stages do not."""
        groups, before = torch_private.live_groups(), self._operations
        self._operations = {group.name: group.operations for group in groups}
        world = max((len(group.ranks) for group in groups), default=0)
        return [
            f"{group.name}@{group.ranks[0]}"
            for group in groups
            if group.operations != before.get(group.name, 0)
            and group.name not in self._pipelined
            and not (self._pipelined and len(group.ranks) == world)
        ][:8]


def _starved_s() -> float:
    """How long the main thread has waited for a CPU."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{os.getpid()}/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0
