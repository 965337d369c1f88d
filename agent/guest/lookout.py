"""Follows this rank's collectives for the probe, and answers the agent's questions about them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from typing import Any

from . import flight, pace, stacks, torch_private, wire
from .connection import Connection

_PULSE_S = 0.25


class Lookout:
    def __init__(self, agent: Connection, paces: bool, main: int) -> None:
        self._agent = agent
        self.main = main
        self._pacer = pace.Pacer(time.monotonic()) if paces else None
        self._counters: dict[tuple[str, str], tuple[int, int]] = {}
        self._told: tuple[object, int] = ({}, 0)
        self._pulse_at = -math.inf
        self._completed = False
        self._deep: tuple[object, list[dict[str, Any]], bool] = (None, [], False)
        self.is_sampling = False

    def sample(self, now: float) -> wire.Paced | None:
        """It runs 40 times a second, so it makes no system call."""
        before, self._counters = self._counters, torch_private.counters()
        if not (self._pacer and self.is_sampling):
            return None
        inside = self._is_pending() and stacks.may_wait(self.main)
        return self._pacer.sample(now, inside, self._counters != before)

    def pulse(self, now: float, at_once: bool) -> None:
        if self._completed and not at_once and now < self._pulse_at + _PULSE_S * 0.9:
            return
        state = (self._counters, torch_private.operations())
        if state == self._told:
            return
        self._told, self._pulse_at = state, now
        self._completed = any(completed >= 0 for _, completed in self._counters.values())
        self._agent.offer(wire.Communicated(self._completed or not self._counters))
        on_device = any(backend == "nccl" for backend, _ in self._counters)
        self.is_sampling = bool(self._pacer and self._counters and not on_device)
        is_timed = self._pacer and on_device and _is_nccl_timed()
        if is_timed and self._pacer and (paced := self._pacer.read_device(now)):
            self._agent.offer(paced)

    def answer(self, look: wire.Look) -> None:
        threads = stacks.threads(self.main)  # first: the others may soon be gone
        frames = threads[0]["frames"] if threads else []
        if look.deep and (look.record_file or self._deep[0] != self._told):
            records = torch_private.records(with_entries=True)
            entries = flight.entries_of(records)
            groups = flight.standing(torch_private.live_groups(), entries)
            pending = any(group["pending"] is not None for group in groups)
            self._deep = (self._told, groups, pending or flight.awaits_a_transfer(entries))
            if look.record_file:
                with contextlib.suppress(OSError), open(look.record_file, "w") as file:
                    file.write(json.dumps(records))
        _, groups, pending = self._deep
        waiting = (pending if look.deep else self._is_pending()) or stacks.is_in_c10d(frames)
        debugged = stacks.is_debugged(threads)
        shown = threads if look.ticket else threads[:1]
        blind = not self._counters and self._told[1] > 100  # a few may be sends
        self._agent.send(
            wire.Looked(look.ticket, waiting, debugged, look.deep, groups, shown, blind)
        )

    def _is_pending(self) -> bool:
        return any(enqueued > completed for enqueued, completed in self._counters.values())


def _is_nccl_timed() -> bool:
    names = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
    return any(
        os.environ.get(name, "0").lower() in ("1", "y", "yes", "t", "true") for name in names
    )
