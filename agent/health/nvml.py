"""Reads GPUs through NVML. Only helper processes use this, because a faulty driver can block."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pynvml

from elasticd.agent.health.gpus import GpuReading, select_visible

T = TypeVar("T")

# Event types.
XID = 0x8
DOUBLE_BIT_ECC = 0x2

# Error codes, as numbers because older versions of pynvml lack some of the names.
_INVALID_ARGUMENT = 2
_NOT_FOUND = 6
_UNKNOWN = 999
# Not found, insufficient power, interrupt issue, GPU is lost, reset required, GPU not found.
_GPU_LOST_ERRORS = (_NOT_FOUND, 8, 11, 15, 16, 28)
# Not supported, no permission, function not found, argument version mismatch, deprecated.
_UNSUPPORTED_ERRORS = (3, 4, 13, 25, 26)
_LOST_AFTER_UNKNOWNS = 3

# Field ids for nvmlDeviceGetFieldValues, and the members of the union that holds a field's value.
_RECOVERY_ACTION = 230
_NVLINK_COUNT = 91
_NVLINK_ERRORS = (38, 45, 52, 59)
_VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")

_FABRIC_DONE = 3
_MAX_NVLINKS = 64
_MAX_EVENTS_PER_POLL = 100


class Gpu:
    """One NVML device. A query that the device does not support is not repeated."""

    def __init__(self, index: int) -> None:
        self._unsupported: set[str] = set()
        self._errors: list[pynvml.NVMLError] = []
        self._unknown_error_streak = 0
        self.handle = self._try_call("handle", lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
        # A lost GPU may no longer report its UUID.
        self.uuid = self._get("UUID") or f"index-{index}"
        pci = self._get("PciInfo")
        self._bus = (pci.domain, pci.bus, pci.device) if pci else None
        self.is_forbidden = "handle" in self._unsupported
        self._open_error = self._find_lost_reason(responds=False) if self.handle is None else None

    def read(self) -> GpuReading:
        """Queries the GPU. An unreported value is None, never a 0 that would look healthy."""
        if self.handle is None:
            return GpuReading(self.uuid, self._bus, lost_reason=self._open_error)
        self._errors = []
        get = self._get
        fields = self._get_fields(_RECOVERY_ACTION, _NVLINK_COUNT, *_NVLINK_ERRORS)
        link_errors = [fields[field] for field in _NVLINK_ERRORS if field in fields]
        nvlinks_up = self._count_active_nvlinks(fields.get(_NVLINK_COUNT, 0))
        rows = get("RemappedRows")
        memory = get("MemoryInfo")
        utilization = get("UtilizationRates")
        power_mw = get("PowerUsage")
        limit_mw = get("EnforcedPowerLimit")
        sram = self._get_struct("SramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t")
        fabric = self._get_struct("GpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t")
        reading = GpuReading(
            uuid=self.uuid,
            bus=self._bus,
            recovery_action=fields.get(_RECOVERY_ACTION),
            ecc_corrected=get("TotalEccErrors", 0, 0),
            ecc_uncorrected=get("TotalEccErrors", 1, 0),
            sram_exceeded=sram and bool(sram.bThresholdExceeded),
            remap_pending=rows and bool(rows[2]),
            remap_failed=rows and bool(rows[3]),
            nvlinks_up=nvlinks_up,
            nvlink_errors=sum(link_errors) if link_errors else None,
            fabric_failed=fabric and fabric.state == _FABRIC_DONE and fabric.status != 0,
            pcie_replays=get("PcieReplayCounter"),
            pcie_width=get("CurrPcieLinkWidth"),
            clock_reasons=self._get_with_fallback(
                "CurrentClocksEventReasons", "CurrentClocksThrottleReasons"
            ),
            sm_mhz=get("ClockInfo", pynvml.NVML_CLOCK_SM),
            celsius=self._get_with_fallback(
                "TemperatureV", "Temperature", pynvml.NVML_TEMPERATURE_GPU
            ),
            slowdown_celsius=get(
                "TemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
            ),
            watts=power_mw and power_mw / 1000,
            limit_watts=limit_mw and limit_mw / 1000,
            memory_used=memory and memory.used,
            memory_total=memory and memory.total,
            utilization=utilization and utilization.gpu / 100,
        )
        lost_reason = self._find_lost_reason(responds=memory is not None)
        return GpuReading(self.uuid, self._bus, lost_reason) if lost_reason else reading

    def _count_active_nvlinks(self, link_count: int) -> int | None:
        """Returns None if a query failed, so that the failure does not look like a lost link."""
        earlier_errors = len(self._errors)
        states = [self._get("NvLinkState", link) for link in range(min(_MAX_NVLINKS, link_count))]
        failed = any(error.value != _INVALID_ARGUMENT for error in self._errors[earlier_errors:])
        return sum(map(bool, states)) if states and not failed else None

    def _find_lost_reason(self, responds: bool) -> str | None:
        """Returns the error that shows the GPU to be lost. An unknown error has to repeat."""
        if not responds and any(error.value == _UNKNOWN for error in self._errors):
            self._unknown_error_streak += 1
        else:
            self._unknown_error_streak = 0
        is_repeated = self._unknown_error_streak >= _LOST_AFTER_UNKNOWNS
        for error in self._errors:
            if is_repeated or error.value in _GPU_LOST_ERRORS:
                return _format_error(error)
        return None

    def _get(self, name: str, *args: Any) -> Any:
        function = getattr(pynvml, f"nvmlDeviceGet{name}", None)  # an older pynvml may lack it
        if function is None or self.handle is None:
            return None
        return self._try_call(f"{name}{args}", lambda: function(self.handle, *args))

    def _get_with_fallback(self, name: str, older_name: str, *args: Any) -> Any:
        value = self._get(name, *args)
        return self._get(older_name, *args) if value is None else value

    def _get_struct(self, name: str, struct_name: str) -> Any:
        if not (hasattr(pynvml, struct_name) and hasattr(pynvml, f"nvmlDeviceGet{name}")):
            return None
        result = getattr(pynvml, struct_name)()
        function = getattr(pynvml, f"nvmlDeviceGet{name}")
        failed = self._try_call(name, lambda: function(self.handle, ctypes.byref(result))) is None
        return None if failed else result

    def _get_fields(self, *ids: int) -> dict[int, int]:
        """Returns the fields that NVML could read. It reports 0 for the others, with an error."""
        values = self._get("FieldValues", ids) or ()
        return {
            value.fieldId: int(getattr(value.value, _VALUE_TYPES[value.valueType]))
            for value in values
            if value.nvmlReturn == 0 and value.valueType < len(_VALUE_TYPES)
        }

    def _try_call(self, name: str, call: Callable[[], T]) -> T | None:
        try:
            return None if name in self._unsupported else call()
        except pynvml.NVMLError as error:
            if error.value in _UNSUPPORTED_ERRORS:
                self._unsupported.add(name)
            # "Not found" from any other query means only that the GPU lacks the feature.
            elif error.value != _NOT_FOUND or name == "handle":
                self._errors.append(error)
            return None


def open_visible_gpus(visible_devices: str | None) -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES selects. Raises OSError if NVML fails."""
    try:
        pynvml.nvmlInit()
        gpus = [Gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise OSError(_format_error(error)) from None
    # The count includes GPUs that this process may not open, which CUDA does not number.
    gpus = [gpu for gpu in gpus if not gpu.is_forbidden]
    # A lost GPU that reports no UUID gets a requested UUID that matches no other GPU.
    requested = [name.strip() for name in (visible_devices or "").split(",")]
    unmatched = [
        name
        for name in requested
        if name.startswith("GPU-") and not any(gpu.uuid.startswith(name) for gpu in gpus)
    ]
    unnamed = [gpu for gpu in gpus if gpu.uuid.startswith("index-")]
    for gpu, name in zip(unnamed, unmatched, strict=False):
        gpu.uuid = name
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    return [by_uuid[uuid] for uuid in select_visible(list(by_uuid), visible_devices)]


class NvmlEventSet:
    """A subscription to the GPUs' Xid and ECC events. False if no GPU could be registered."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._uuids = {}
        with contextlib.suppress(pynvml.NVMLError):
            self._set = pynvml.nvmlEventSetCreate()
            for gpu in (gpu for gpu in gpus if gpu.handle is not None):
                with contextlib.suppress(pynvml.NVMLError):
                    # Asking for one unsupported event type would register none.
                    supported = pynvml.nvmlDeviceGetSupportedEventTypes(gpu.handle)
                    wanted = supported & (XID | DOUBLE_BIT_ECC)
                    pynvml.nvmlDeviceRegisterEvents(gpu.handle, wanted, self._set)
                    self._uuids[_handle_address(gpu.handle)] = gpu.uuid

    def __bool__(self) -> bool:
        return bool(self._uuids)

    def poll(self, wait_ms: int) -> Iterator[tuple[str, int, int]]:
        """Yields each waiting event's GPU UUID, type and data. Raises OSError if NVML fails."""
        for _ in range(_MAX_EVENTS_PER_POLL):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._set, wait_ms)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:
                    return
                raise OSError(_format_error(error)) from None
            if uuid := self._uuids.get(_handle_address(event.device)):
                yield uuid, event.eventType, event.eventData
            wait_ms = 0


def _handle_address(handle: Any) -> int | None:
    """Returns a key for a GPU. Two handle objects for the same GPU do not compare equal."""
    return ctypes.cast(handle, ctypes.c_void_p).value


def _format_error(error: pynvml.NVMLError) -> str:
    return f"{error}, NVML error {error.value}"
