"""Findings about the host: its memory, its disk and its InfiniBand ports. Reading may block."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from elasticd.agent.core.faults import Finding
from elasticd.agent.core.signs import Blame

_LOW_MEMORY = 0.03
_LOW_DISK_BYTES = 256 << 20
_DOWN_IN_A_ROW = 2


class HostDetector:
    def __init__(self, disk: Path, sysfs: Path) -> None:
        self._disk = disk
        self._infiniband = sysfs / "class" / "infiniband"
        self._down: dict[Path, int] = {}  # readings in a row, for each port that was ever active
        self._flaps: dict[Path, int] = {}
        self.figures: dict[str, float] = {}  # at the last reading

    def read(self) -> list[Finding]:
        return [*self._resources(), *self._ports()]

    def _resources(self) -> Iterator[Finding]:
        memory = psutil.virtual_memory()
        self.figures["memory_available_bytes"] = memory.available
        self.figures["memory_total_bytes"] = memory.total
        if memory.available < _LOW_MEMORY * memory.total:
            text = f"{memory.available >> 20} of the host's {memory.total >> 20} MiB are available"
            yield Finding("host_memory_low", Blame.NODE, text)
        with contextlib.suppress(OSError):
            self.figures["disk_free_bytes"] = free = psutil.disk_usage(str(self._disk)).free
            if free < _LOW_DISK_BYTES:
                yield Finding("disk_low", Blame.STORAGE, f"{self._disk} has {free >> 20} MiB free")

    def _ports(self) -> Iterator[Finding]:
        for port in sorted({*self._infiniband.glob("*/ports/*"), *self._down}):
            name, state = (
                f"InfiniBand port {port.parent.parent.name}:{port.name}",
                _read(port / "state"),
            )
            if "ACTIVE" in state:
                self._down[port] = 0
            elif port in self._down:
                self._down[port] += 1
                if self._down[port] >= _DOWN_IN_A_ROW:
                    text = f"{name} is {state.rpartition(' ')[2].lower() or 'gone'}"
                    yield Finding("ib_port_down", Blame.NETWORK, text)
            # A restricted function logs an error at each failed read, so one is enough.
            if port in self._down and self._flaps.get(port) != -1:
                count = _read(port / "counters" / "link_downed")
                flaps = int(count) if count.isdigit() else -1
                if flaps > self._flaps.get(port, flaps):
                    yield Finding("ib_link_flap", Blame.NETWORK, f"{name} has lost its link")
                self._flaps[port] = flaps


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
