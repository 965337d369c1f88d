"""Reads GPUs through NVML. Any call can block on a sick driver, so it runs in helper processes."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pynvml

from elasticd.agent.health.gpus import GpuReading, select_visible

T = TypeVar("T")

XID, DOUBLE_BIT_ECC = 0x8, 0x2
_INVALID_ARGUMENT, _UNKNOWN = 2, 999
_GPU_LOST_ERRORS = (
    6,
    8,
    11,
    15,
    16,
    28,
)  # not found, no power, no interrupts, lost, and needs a reset
_UNSUPPORTED_ERRORS = (3, 4, 13, 25, 26)
_LOST_AFTER_UNKNOWNS = 3
_RECOVERY_ACTION, _NVLINK_COUNT, _NVLINK_ERRORS = 230, 91, (38, 45, 52, 59)
_VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_FABRIC_DONE = 3


class Gpu:
    def __init__(self, index: int) -> None:
        self._unsupported: set[str] = set()
        self._errors: list[pynvml.NVMLError] = []
        self._unknown_error_streak = 0
        self.handle = self._try_call("handle", lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
        # A lost GPU may no longer say who it is.
        self.uuid = self._get("UUID") or f"index-{index}"
        pci = self._get("PciInfo")
        self._bus = (pci.domain, pci.bus, pci.device) if pci else None
        self.is_forbidden = "handle" in self._unsupported
        self._open_error = self._find_lost_reason(answers=False) if self.handle is None else None

    def read(self) -> GpuReading:
        """What a GPU does not tell is None, and never a 0 that would look healthy."""
        if self.handle is None:
            return GpuReading(self.uuid, self._bus, self._open_error)
        get, self._errors = self._get, []
        fields = self._get_fields(_RECOVERY_ACTION, _NVLINK_COUNT, *_NVLINK_ERRORS)
        link_errors = [fields[field] for field in _NVLINK_ERRORS if field in fields]
        links = range(min(64, fields.get(_NVLINK_COUNT, 0)))
        before = len(self._errors)
        states = [get("NvLinkState", link) for link in links]
        failed = any(error.value != _INVALID_ARGUMENT for error in self._errors[before:])
        rows, memory, load = get("RemappedRows"), get("MemoryInfo"), get("UtilizationRates")
        power_mw, limit_mw = get("PowerUsage"), get("EnforcedPowerLimit")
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
            nvlinks_up=sum(map(bool, states)) if states and not failed else None,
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
            utilization=load and load.gpu / 100,
        )
        loss = self._find_lost_reason(answers=memory is not None)
        return GpuReading(self.uuid, self._bus, loss) if loss else reading

    def _find_lost_reason(self, answers: bool) -> str | None:
        has_unknown = any(error.value == _UNKNOWN for error in self._errors)
        self._unknown_error_streak = (
            self._unknown_error_streak + 1 if has_unknown and not answers else 0
        )
        is_repeated = self._unknown_error_streak >= _LOST_AFTER_UNKNOWNS
        return next(
            (_format_error(e) for e in self._errors if e.value in _GPU_LOST_ERRORS or is_repeated),
            None,
        )

    def _get(self, name: str, *args: Any) -> Any:
        function = getattr(pynvml, f"nvmlDeviceGet{name}", None)  # an older binding lacks some
        if function is None or self.handle is None:
            return None
        return self._try_call(f"{name}{args}", lambda: function(self.handle, *args))

    def _get_with_fallback(self, name: str, older: str, *args: Any) -> Any:
        value = self._get(name, *args)
        return self._get(older, *args) if value is None else value

    def _get_struct(self, name: str, kind: str) -> Any:
        if not (hasattr(pynvml, kind) and hasattr(pynvml, f"nvmlDeviceGet{name}")):
            return None
        result, function = getattr(pynvml, kind)(), getattr(pynvml, f"nvmlDeviceGet{name}")
        failed = self._try_call(name, lambda: function(self.handle, ctypes.byref(result))) is None
        return None if failed else result

    def _get_fields(self, *ids: int) -> dict[int, int]:
        """The call succeeds even if a field fails, and that field then reads 0."""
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
            elif error.value != 6 or name == "handle":  # a feature may be "not found" too
                self._errors.append(error)
            return None


def open_visible_gpus(visible_devices: str | None) -> list[Gpu]:
    """Raises OSError if NVML cannot say."""
    try:
        pynvml.nvmlInit()
        gpus = [Gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise OSError(_format_error(error)) from None
    # The count includes GPUs that this process may not open, which CUDA does not number.
    gpus = [gpu for gpu in gpus if not gpu.is_forbidden]
    wanted = [
        name
        for name in map(str.strip, (visible_devices or "").split(","))
        if name.startswith("GPU-")
    ]
    unknown = [name for name in wanted if not any(gpu.uuid.startswith(name) for gpu in gpus)]
    for gpu, name in zip((g for g in gpus if g.uuid.startswith("index-")), unknown, strict=False):
        gpu.uuid = name
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    return [by_uuid[uuid] for uuid in select_visible(list(by_uuid), visible_devices)]


class NvmlEventSet:
    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._uuids = {}
        with contextlib.suppress(pynvml.NVMLError):
            self._set = pynvml.nvmlEventSetCreate()
            for gpu in (gpu for gpu in gpus if gpu.handle is not None):
                with contextlib.suppress(pynvml.NVMLError):
                    # One bit that the GPU lacks would have it register nothing.
                    supported = pynvml.nvmlDeviceGetSupportedEventTypes(gpu.handle)
                    wanted = supported & (XID | DOUBLE_BIT_ECC)
                    pynvml.nvmlDeviceRegisterEvents(gpu.handle, wanted, self._set)
                    self._uuids[_handle_address(gpu.handle)] = gpu.uuid

    def __bool__(self) -> bool:
        return bool(self._uuids)

    def poll(self, wait_ms: int) -> Iterator[tuple[str, int, int]]:
        """Yields the GPU, type and data of those that have come. Raises OSError on trouble."""
        for _ in range(100):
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
    """Two handles of one GPU do not compare equal."""
    return ctypes.cast(handle, ctypes.c_void_p).value


def _format_error(error: pynvml.NVMLError) -> str:
    return f"{error}, NVML error {error.value}"
