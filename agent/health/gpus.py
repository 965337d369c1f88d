"""Turns readings of the job's GPUs into findings."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from elasticd.agent.core.diagnosis import log_patterns
from elasticd.agent.core.model.faults import FaultDomain, Finding

_POWER_BRAKE, _HARDWARE_SLOWDOWN, _SOFTWARE_THERMAL = 0x80, 0x48, 0x20
# These flicker while clocks change, and count only in so many readings in a row.
_DEBOUNCED_KINDS = (
    *("hardware_slowdown", "power_brake", "thermal_slowdown"),
    *("clock_low", "pcie_narrow", "nvlink_down"),
)
_DEBOUNCE_READINGS = 3
# By counter: how much it must rise from one reading to the next, and what that means.
_COUNTER_THRESHOLDS = {
    "ecc_uncorrected": (1, "ecc_uncorrectable", "uncorrectable ECC errors"),
    "ecc_corrected": (100, "ecc_corrected", "corrected ECC errors"),
    "nvlink_errors": (100, "nvlink_errors", "NVLink errors"),
    "pcie_replays": (10, "pcie_replays", "PCIe replays"),
}
_HARMLESS_KINDS = ("gpu_memory_full", "row_remap_pending", "ecc_corrected")


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    bus: tuple[int, ...] | None = None
    lost_reason: str | None = None  # NVML's words
    recovery_action: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    sram_exceeded: bool | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    nvlinks_up: int | None = None
    nvlink_errors: int | None = None
    fabric_failed: bool | None = None
    pcie_replays: int | None = None
    pcie_width: int | None = None
    clock_reasons: int | None = None
    sm_mhz: int | None = None
    celsius: int | None = None
    slowdown_celsius: int | None = None
    watts: float | None = None
    limit_watts: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    utilization: float | None = None

    @property
    def has_fault_data(self) -> bool:
        """Has the GPU answered any question about its faults?"""
        answers = (
            self.recovery_action,
            self.ecc_uncorrected,
            self.remap_failed,
            self.clock_reasons,
        )
        return any(answer is not None for answer in answers)


class GpuDetector:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.readings: list[GpuReading] = []  # in the order of CUDA_VISIBLE_DEVICES
        self._max_link_counts: dict[
            tuple[str, str], int
        ] = {}  # by GPU: links and lanes that it has had
        self._streaks: Counter[tuple[str, str]] = Counter()

    def make_finding(self, uuid: str, sign: log_patterns.LogMatch, text: str) -> Finding:
        index = [reading.uuid for reading in self.readings].index(uuid)
        rank = index if index < self._workers else None
        # A worker that has caused such an Xid itself fails by itself.
        foreign = rank is None and sign.fault_domain is FaultDomain.USER
        return Finding(
            sign.cause, sign.fault_domain, f"{uuid}: {text}", uuid, rank, sign.xid, foreign
        )

    def update(self, readings: Sequence[GpuReading]) -> list[Finding]:
        """Returns what holds now. Counters that were high to begin with are no news."""
        last, listed = {old.uuid: old for old in self.readings}, {new.uuid for new in readings}
        if len(readings) < len(last):
            gone = [old for old in last.values() if old.uuid not in listed]
            readings = [
                *readings,
                *(GpuReading(old.uuid, old.bus, "no longer listed") for old in gone),
            ]
        self.readings = list(readings)
        found = []
        for new in readings:
            peers = [other for other in readings if other is not new and not other.lost_reason]
            troubles = [
                *self._find_faults(new),
                *_find_slowdowns(new, peers),
                *_find_counter_increases(new, last.get(new.uuid)),
            ]
            for kind, text in troubles:
                blame = FaultDomain.NODE if kind == "node_reboot_required" else FaultDomain.GPU
                sign = log_patterns.LogMatch(
                    kind, FaultDomain.NONE if kind in _HARMLESS_KINDS else blame
                )
                found.append(self.make_finding(new.uuid, sign, text))
        keys = [(str(finding.gpu), finding.kind) for finding in found]
        self._streaks = Counter({key: self._streaks[key] + 1 for key in keys})
        return [
            finding
            for finding, key in zip(found, keys, strict=True)
            if finding.kind not in _DEBOUNCED_KINDS or self._streaks[key] >= _DEBOUNCE_READINGS
        ]

    def _find_faults(self, gpu: GpuReading) -> Iterator[tuple[str, str]]:
        if gpu.lost_reason:
            yield "gpu_lost", f"it does not answer ({gpu.lost_reason})"
        if gpu.recovery_action:
            kind = log_patterns.classify_recovery_action(gpu.recovery_action).cause
            need = "a reboot" if kind == "node_reboot_required" else "a reset"
            yield kind, f"the driver asks for {need} (recovery action {gpu.recovery_action})"
        for holds, kind, text in (
            (gpu.remap_failed, "row_remap_failure", "it could not remap a bad row of memory"),
            (
                gpu.remap_pending,
                "row_remap_pending",
                "a bad row will be remapped at its next reset",
            ),
            (gpu.sram_exceeded, "sram_threshold", "its SRAM has had too many errors"),
            (gpu.fabric_failed, "fabric_not_ready", "it could not join the NVLink fabric"),
        ):
            if holds:
                yield kind, text
        for count, kind, what in (
            (gpu.nvlinks_up, "nvlink_down", "NVLinks"),
            (gpu.pcie_width, "pcie_narrow", "PCIe lanes"),
        ):
            best = self._max_link_counts[gpu.uuid, kind] = max(
                self._max_link_counts.get((gpu.uuid, kind), 0), count or 0
            )
            if count is not None and count < best:
                yield kind, f"only {count} of its {best} {what} are up"
        if gpu.memory_used and gpu.memory_total and gpu.memory_used > 0.995 * gpu.memory_total:
            yield "gpu_memory_full", f"its {gpu.memory_total / 2**30:.0f} GiB of memory are full"


def _find_slowdowns(gpu: GpuReading, peers: Sequence[GpuReading]) -> Iterator[tuple[str, str]]:
    def usual(field: str, among: Sequence[GpuReading] = peers) -> float | None:
        values = [value for peer in among if (value := getattr(peer, field))]
        return statistics.median(values) if values else None

    busy_peers = [peer for peer in peers if (peer.utilization or 0) > 0.5]
    reasons, mhz, usual_mhz = gpu.clock_reasons or 0, gpu.sm_mhz, usual("sm_mhz", busy_peers)
    lag = mhz / usual_mhz if mhz and usual_mhz and (gpu.utilization or 0) > 0.5 else 1
    figures = ", ".join(
        f"{value:.0f} {unit}" + (f" (the others {other:.0f})" if other else "")
        for value, unit, other in (
            (mhz, "MHz", usual("sm_mhz")),
            (gpu.celsius, "°C", usual("celsius")),
        )
        if value is not None
    )
    if reasons & _POWER_BRAKE:
        yield "power_brake", f"the power brake is on, at {figures}"
    elif reasons & _HARDWARE_SLOWDOWN:
        yield "hardware_slowdown", f"the hardware has slowed it down, at {figures}"
    elif reasons & _SOFTWARE_THERMAL and lag < 0.9:
        yield "thermal_slowdown", f"heat has slowed it down, at {figures}"
    elif lag < 0.8:
        yield "clock_low", f"its clock is low, at {figures}"
    if gpu.celsius and gpu.slowdown_celsius and gpu.celsius >= gpu.slowdown_celsius - 3:
        yield "hot", f"it is at {gpu.celsius} °C, and slows down at {gpu.slowdown_celsius}"
    if gpu.limit_watts and (others := usual("limit_watts")) and gpu.limit_watts < 0.9 * others:
        yield (
            "power_limit_low",
            f"its power limit is {gpu.limit_watts:.0f} W, the others' {others:.0f}",
        )


def _find_counter_increases(new: GpuReading, old: GpuReading | None) -> Iterator[tuple[str, str]]:
    for counter, (limit, kind, what) in _COUNTER_THRESHOLDS.items():
        now, before = getattr(new, counter), getattr(old, counter, None)
        if now is not None and before is not None and now - before >= limit:
            yield kind, f"its count of {what} has risen from {before} to {now}"


def select_visible(uuids: list[str], visible_devices: str | None) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no GPU.

    An index is taken in NVML's order, which is CUDA's too where the GPUs are alike.
    """
    if visible_devices is None:
        return uuids
    chosen = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.isdigit():
            matches = uuids[int(entry) : int(entry) + 1]
        else:
            matches = [uuid for uuid in uuids if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen
