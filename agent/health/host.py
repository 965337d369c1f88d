"""Findings about the host: its memory, its disk and its InfiniBand ports. Reading may block."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from elasticd.agent.core.model.faults import FaultDomain, Finding

_LOW_MEMORY_FRACTION = 0.03
_LOW_DISK_BYTES = 256 << 20
_PORT_DOWN_READINGS = 2


class HostDetector:
    def __init__(self, disk: Path, sysfs: Path) -> None:
        self._disk = disk
        self._infiniband = sysfs / "class" / "infiniband"
        self._down_streaks: dict[
            Path, int
        ] = {}  # readings in a row, for each port that was ever active
        self._flap_counts: dict[Path, int] = {}
        self.metrics: dict[str, float] = {}  # at the last reading

    def read(self) -> list[Finding]:
        return [*self._check_resources(), *self._check_infiniband()]

    def _check_resources(self) -> Iterator[Finding]:
        memory = psutil.virtual_memory()
        self.metrics["memory_available_bytes"] = memory.available
        self.metrics["memory_total_bytes"] = memory.total
        if memory.available < _LOW_MEMORY_FRACTION * memory.total:
            text = f"{memory.available >> 20} of the host's {memory.total >> 20} MiB are available"
            yield Finding("host_memory_low", FaultDomain.NODE, text)
        with contextlib.suppress(OSError):
            self.metrics["disk_free_bytes"] = free = psutil.disk_usage(str(self._disk)).free
            if free < _LOW_DISK_BYTES:
                yield Finding(
                    "disk_low", FaultDomain.STORAGE, f"{self._disk} has {free >> 20} MiB free"
                )

    def _check_infiniband(self) -> Iterator[Finding]:
        for port in sorted({*self._infiniband.glob("*/ports/*"), *self._down_streaks}):
            name, state = (
                f"InfiniBand port {port.parent.parent.name}:{port.name}",
                _read_sysfs(port / "state"),
            )
            if "ACTIVE" in state:
                self._down_streaks[port] = 0
            elif port in self._down_streaks:
                self._down_streaks[port] += 1
                if self._down_streaks[port] >= _PORT_DOWN_READINGS:
                    text = f"{name} is {state.rpartition(' ')[2].lower() or 'gone'}"
                    yield Finding("ib_port_down", FaultDomain.NETWORK, text)
            # A restricted function logs an error at each failed read, so one is enough.
            if port in self._down_streaks and self._flap_counts.get(port) != -1:
                count = _read_sysfs(port / "counters" / "link_downed")
                flaps = int(count) if count.isdigit() else -1
                if flaps > self._flap_counts.get(port, flaps):
                    yield Finding("ib_link_flap", FaultDomain.NETWORK, f"{name} has lost its link")
                self._flap_counts[port] = flaps


def _read_sysfs(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
