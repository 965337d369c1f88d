"""Checks the host's memory, disk space and InfiniBand ports."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from elasticd.agent.core.model.faults import FaultDomain, Finding
from elasticd.agent.host_memory import read_memory

_LOW_MEMORY_FRACTION = 0.03
_LOW_DISK_BYTES = 256 << 20
_PORT_DOWN_READINGS = 2
_UNREADABLE = -1


class HostDetector:
    def __init__(self, disk: Path, sysfs: Path) -> None:
        self._disk = disk
        self._sysfs = sysfs
        self._infiniband = sysfs / "class" / "infiniband"
        # For each port that has ever been active: the consecutive readings in which it was not.
        self._down_streaks: dict[Path, int] = {}
        self._flap_counts: dict[Path, int] = {}
        self.metrics: dict[str, float] = {}  # from the last reading

    def read(self) -> list[Finding]:
        """Returns the findings that hold now. May block, so the monitor calls it in a thread."""
        return [*self._check_memory(), *self._check_disk(), *self._check_infiniband()]

    def _check_memory(self) -> Iterator[Finding]:
        memory = read_memory(self._sysfs)
        self.metrics["memory_available_bytes"] = memory.available_bytes
        self.metrics["memory_total_bytes"] = memory.total_bytes
        limit = min(memory.limits, key=lambda one: one.available_bytes / max(1, one.total_bytes))
        if limit.available_bytes < _LOW_MEMORY_FRACTION * limit.total_bytes:
            amounts = f"{limit.available_bytes >> 20} of {limit.total_bytes >> 20} MiB"
            scope = " within the cgroup's limit" if limit.is_cgroup else ""
            domain = FaultDomain.USER if limit.is_cgroup else FaultDomain.NODE
            yield Finding("host_memory_low", domain, f"only {amounts} of RAM are available{scope}")

    def _check_disk(self) -> Iterator[Finding]:
        with contextlib.suppress(OSError):
            free_bytes = psutil.disk_usage(str(self._disk)).free
            self.metrics["disk_free_bytes"] = free_bytes
            if free_bytes < _LOW_DISK_BYTES:
                text = f"{self._disk} has only {free_bytes >> 20} MiB free"
                yield Finding("disk_low", FaultDomain.STORAGE, text)

    def _check_infiniband(self) -> Iterator[Finding]:
        for port in sorted({*self._infiniband.glob("*/ports/*"), *self._down_streaks}):
            name = f"InfiniBand port {port.parent.parent.name}:{port.name}"
            state = _read_sysfs(port / "state")  # such as "4: ACTIVE" or "1: DOWN"
            if "ACTIVE" in state:
                self._down_streaks[port] = 0
            elif port in self._down_streaks:
                self._down_streaks[port] += 1
            else:
                continue  # a port that has never been active is not in use
            if self._down_streaks[port] >= _PORT_DOWN_READINGS:
                state_name = state.rpartition(" ")[2].lower() or "gone"
                yield Finding("ib_port_down", FaultDomain.NETWORK, f"{name} is {state_name}")
            if self._has_flapped(port):
                yield Finding("ib_link_flap", FaultDomain.NETWORK, f"{name} has lost its link")

    def _has_flapped(self, port: Path) -> bool:
        """Returns whether the port's link has gone down since the last reading."""
        previous = self._flap_counts.get(port)
        # A restricted PCI function logs a kernel error at each failed read, so do not retry.
        if previous == _UNREADABLE:
            return False
        text = _read_sysfs(port / "counters" / "link_downed")
        count = int(text) if text.isdigit() else _UNREADABLE
        self._flap_counts[port] = count
        return previous is not None and count > previous


def _read_sysfs(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
