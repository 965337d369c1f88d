"""Turns readings of the job's GPUs into findings."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from elasticd.agent.core import signs
from elasticd.agent.core.faults import Finding
from elasticd.agent.core.signs import Blame

_POWER_BRAKE, _HARDWARE_SLOWDOWN, _SOFTWARE_THERMAL = 0x80, 0x48, 0x20
# These flicker while clocks change, and count only in so many readings in a row.
_FLICKERING = (
    *("hardware_slowdown", "power_brake", "thermal_slowdown"),
    *("clock_low", "pcie_narrow", "nvlink_down"),
)
_IN_A_ROW = 3
# By counter: how much it must rise from one reading to the next, and what that means.
_RISES = {
    "ecc_uncorrected": (1, "ecc_uncorrectable", "uncorrectable ECC errors"),
    "ecc_corrected": (100, "ecc_corrected", "corrected ECC errors"),
    "nvlink_errors": (100, "nvlink_errors", "NVLink errors"),
    "pcie_replays": (10, "pcie_replays", "PCIe replays"),
}
_HARMLESS = ("gpu_memory_full", "row_remap_pending", "ecc_corrected")


@dataclass(frozen=True)
class Reading:
    uuid: str
    bus: tuple[int, ...] | None = None
    lost: str | None = None  # NVML's words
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
    def is_known(self) -> bool:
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
        self.readings: list[Reading] = []  # in the order of CUDA_VISIBLE_DEVICES
        self._best: dict[tuple[str, str], int] = {}  # by GPU: links and lanes that it has had
        self._streaks: Counter[tuple[str, str]] = Counter()

    def finding(self, uuid: str, sign: signs.Sign, text: str) -> Finding:
        index = [reading.uuid for reading in self.readings].index(uuid)
        rank = index if index < self._workers else None
        # A worker that has caused such an Xid itself fails by itself.
        foreign = rank is None and sign.blame is Blame.USER
        return Finding(sign.cause, sign.blame, f"{uuid}: {text}", uuid, rank, sign.xid, foreign)

    def update(self, readings: Sequence[Reading]) -> list[Finding]:
        """Returns what holds now. Counters that were high to begin with are no news."""
        last, listed = {old.uuid: old for old in self.readings}, {new.uuid for new in readings}
        if len(readings) < len(last):
            gone = [old for old in last.values() if old.uuid not in listed]
            readings = [
                *readings,
                *(Reading(old.uuid, old.bus, "no longer listed") for old in gone),
            ]
        self.readings = list(readings)
        found = []
        for new in readings:
            peers = [other for other in readings if other is not new and not other.lost]
            troubles = [
                *self._faults(new),
                *_slowdowns(new, peers),
                *_rises(new, last.get(new.uuid)),
            ]
            for kind, text in troubles:
                blame = Blame.NODE if kind == "node_reboot_required" else Blame.GPU
                sign = signs.Sign(kind, Blame.NONE if kind in _HARMLESS else blame)
                found.append(self.finding(new.uuid, sign, text))
        keys = [(str(finding.gpu), finding.kind) for finding in found]
        self._streaks = Counter({key: self._streaks[key] + 1 for key in keys})
        return [
            finding
            for finding, key in zip(found, keys, strict=True)
            if finding.kind not in _FLICKERING or self._streaks[key] >= _IN_A_ROW
        ]

    def _faults(self, gpu: Reading) -> Iterator[tuple[str, str]]:
        if gpu.lost:
            yield "gpu_lost", f"it does not answer ({gpu.lost})"
        if gpu.recovery_action:
            kind = signs.of_recovery_action(gpu.recovery_action).cause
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
            best = self._best[gpu.uuid, kind] = max(self._best.get((gpu.uuid, kind), 0), count or 0)
            if count is not None and count < best:
                yield kind, f"only {count} of its {best} {what} are up"
        if gpu.memory_used and gpu.memory_total and gpu.memory_used > 0.995 * gpu.memory_total:
            yield "gpu_memory_full", f"its {gpu.memory_total / 2**30:.0f} GiB of memory are full"


def _slowdowns(gpu: Reading, peers: Sequence[Reading]) -> Iterator[tuple[str, str]]:
    def usual(field: str, among: Sequence[Reading] = peers) -> float | None:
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


def _rises(new: Reading, old: Reading | None) -> Iterator[tuple[str, str]]:
    for counter, (limit, kind, what) in _RISES.items():
        now, before = getattr(new, counter), getattr(old, counter, None)
        if now is not None and before is not None and now - before >= limit:
            yield kind, f"its count of {what} has risen from {before} to {now}"


def select(uuids: list[str], visible_devices: str | None) -> list[str]:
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
