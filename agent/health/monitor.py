"""Runs the node's detectors, each where it can block without harm, and passes on what they find."""

import asyncio
import contextlib
import ctypes
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from elasticd.agent.aio import run_in_thread, wait_for_event
from elasticd.agent.core import events
from elasticd.agent.core.diagnosis import log_patterns
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import (
    FaultAction,
    FaultDomain,
    Finding,
    HealthPolicy,
    Quarantine,
)
from elasticd.agent.health.gpus import GpuDetector, GpuReading
from elasticd.agent.health.host import HostDetector
from elasticd.agent.health.kernel_log import KernelLog
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process import environment
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess, run_command
from elasticd.agent.runtime.ipc import framing, helper_messages
from elasticd.agent.spec import JobSpec

_GPU_INTERVAL_S, _HOST_INTERVAL_S = 1.0, 5.0
_NO_GPU_RETRY_S = 60.0
NVML_TIMEOUT_S = 10.0  # a single request to a sick GPU's firmware waits 6 s
_CHECK_TIMEOUT_S = 1.0
_SELF_TEST_TIMEOUT_S = 300.0
_STATUS_FIELDS = ("celsius", "sm_mhz", "watts", "utilization", "memory_used")
_GPU_CAUSES = ("fallen_off_bus", "gpu_init_failed")


class _NvmlProcess(ManagedProcess):
    def __init__(self, switchboard: IpcServer, hear: Callable[[framing.IpcMessage], None]) -> None:
        super().__init__(switchboard)
        self._handle_message = hear
        self.requested_at: float | None = time.monotonic()
        self.answered = asyncio.Event()

    def request_readings(self) -> None:
        if self.requested_at is None:
            self.requested_at = time.monotonic()
            self.answered.clear()
            self.send(helper_messages.ReadGpus())

    def on_connect(self, channel: IpcChannel) -> None:
        channel.send(helper_messages.ReadGpus())

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        self._handle_message(message)
        if isinstance(message, helper_messages.GpuReadings):
            self.requested_at = None
            self.answered.set()

    def on_gone(self) -> None:
        self.answered.set()


class HealthMonitor:
    def __init__(
        self,
        spec: JobSpec,
        switchboard: IpcServer,
        logs: LogRouter,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._spec = spec
        self._policy = spec.rendezvous.health or HealthPolicy()
        self._ipc_server = switchboard
        self._logs = logs
        self._emit = emit
        self._gpus = GpuDetector(spec.local_world_size)
        self._host = HostDetector(logs.root, spec.sysfs)
        self._kernel_log = KernelLog(spec.kernel_log, self._on_kernel_line)
        self._nvml_process: _NvmlProcess | None = None
        self._has_nvml = spec.env.get("CUDA_VISIBLE_DEVICES") != "" and has_nvml()
        self._are_gpus_listed = not self._has_nvml
        self._found_gpus = asyncio.Event()
        self._nvml_pause_lock = asyncio.Lock()
        self._active_findings: dict[str, list[Finding]] = {"gpus": [], "driver": [], "host": []}
        self._pending_gpu_events: list[helper_messages.GpuEvent] = []

    @property
    def has_gpus(self) -> bool:
        return bool(self._gpus.readings)

    @property
    def gpu_readings(self) -> list[GpuReading]:
        """None while the driver does not answer: the last ones would pass for new."""
        return [] if self._active_findings["driver"] else self._gpus.readings

    @property
    def host_metrics(self) -> dict[str, float]:
        return dict(self._host.metrics)

    async def watch_gpus(self) -> None:
        while self._has_nvml:
            await self._read_gpus(_GPU_INTERVAL_S)
            await wait_for_event(
                self._found_gpus, _NO_GPU_RETRY_S
            )  # NVML's first answer may come late
            await asyncio.sleep(_GPU_INTERVAL_S)

    async def watch_host(self) -> None:
        while True:
            try:
                self._set_findings(
                    "host", await run_in_thread(self._host.read, 600, "reading the host")
                )
            except TimeoutError:
                return  # one stuck thread is enough
            await asyncio.sleep(_HOST_INTERVAL_S)

    async def run_check(self) -> None:
        self._kernel_log.read()
        if self.has_gpus:
            await self._read_gpus(_CHECK_TIMEOUT_S)
        self._emit(events.HealthChecked())

    async def run_self_test(self, number: int) -> None:
        if self._has_nvml:
            await self._read_gpus(NVML_TIMEOUT_S)
        for finding in self._all_findings():
            self._emit(events.FaultDetected(finding))
        if command := self._spec.self_test:
            routes, env = self._logs.helper_routes("self-test"), self._spec.env
            if problem := await run_command(
                self._ipc_server, command, env, routes, _SELF_TEST_TIMEOUT_S
            ):
                self._emit(
                    events.FaultDetected(
                        Finding("self_test", FaultDomain.NODE, f"the self-test {problem}")
                    )
                )
        self._emit(events.SelfTestFinished(number))

    @contextlib.asynccontextmanager
    async def pause_nvml(self) -> AsyncIterator[None]:
        """A GPU cannot be reset while anything has it open."""
        async with self._nvml_pause_lock:
            await self._stop_nvml_process()
            yield

    def is_gpu_busy(self, local_rank: int) -> bool | None:
        readings = self.gpu_readings[local_rank : local_rank + 1]
        load = readings[0].utilization if readings else None
        return None if load is None else load > 0.05

    def describe(self, quarantine: Quarantine | None) -> dict[str, Any]:
        gpus = [self._describe_gpu(reading, quarantine) for reading in self._gpus.readings]
        return {
            "gpus": gpus if self._are_gpus_listed else None,
            "kernel_log": "ok" if self._kernel_log.is_readable else "unknown",
            "findings": [finding.text for finding in self._all_findings()][:16],
        }

    async def close(self) -> None:
        self._has_nvml = False
        self._kernel_log.close()
        await self._stop_nvml_process()

    def _describe_gpu(self, reading: GpuReading, quarantine: Quarantine | None) -> dict[str, Any]:
        own = [finding for finding in self._active_findings["gpus"] if finding.gpu == reading.uuid]
        is_fatal = any(
            self._policy.action_for(finding) is FaultAction.QUARANTINE for finding in own
        )
        if reading.lost_reason or is_fatal or (quarantine and quarantine.gpu == reading.uuid):
            health = "failed"
        elif self._active_findings["driver"] or not (own or reading.has_fault_data):
            health = "unknown"
        else:
            health = "degraded" if any(f.kind != "gpu_memory_full" for f in own) else "ok"
        return {"uuid": reading.uuid, "health": health} | {
            f: getattr(reading, f) for f in _STATUS_FIELDS
        }

    async def _read_gpus(self, patience_s: float) -> None:
        if self._nvml_pause_lock.locked():
            async with self._nvml_pause_lock:
                pass
        sensor = self._nvml_process
        if sensor is None or sensor.gone.is_set():  # one that is stuck is never replaced
            self._nvml_process = sensor = _NvmlProcess(self._ipc_server, self._on_nvml_message)
            argv = environment.helper_argv("elasticd.agent.health.nvml_server")
            with contextlib.suppress(OSError):  # it then shows as one that has died
                await sensor.start(argv, self._spec.env, self._logs.helper_routes("sensor"))
        sensor.request_readings()
        await wait_for_event(sensor.answered, patience_s)
        if sensor.exit_info and sensor is self._nvml_process:
            self._set_driver_finding(
                "no_driver", f"the GPU sensor died ({sensor.last_stderr_line()})"
            )
        elif sensor.requested_at and time.monotonic() >= sensor.requested_at + NVML_TIMEOUT_S:
            self._set_driver_finding(
                "driver_blocked", f"NVML has not answered for {NVML_TIMEOUT_S:.0f} s"
            )

    async def _stop_nvml_process(self) -> None:
        sensor, self._nvml_process = self._nvml_process, None
        if sensor:
            await sensor.kill()

    def _on_nvml_message(self, message: framing.IpcMessage) -> None:
        if isinstance(message, helper_messages.GpuEvent):
            self._pending_gpu_events = [*self._pending_gpu_events[-100:], message]
        elif isinstance(message, helper_messages.GpuReadings) and message.problem:
            self._set_driver_finding("no_driver", f"NVML cannot list the GPUs ({message.problem})")
        elif isinstance(message, helper_messages.GpuReadings):
            has_mig = "MIG-" in self._spec.env.get("CUDA_VISIBLE_DEVICES", "")
            self._are_gpus_listed, self._active_findings["driver"] = not has_mig, []
            self._set_findings(
                "gpus", self._gpus.update(msgspec.convert(message.readings, list[GpuReading]))
            )
            if self.has_gpus:
                self._found_gpus.set()
        while self.has_gpus and self._pending_gpu_events:
            event = self._pending_gpu_events.pop(0)
            sign = log_patterns.classify_xid(event.xid)
            if any(reading.uuid == event.uuid for reading in self._gpus.readings):
                text = f"Xid {event.xid} ({sign.cause.replace('_', ' ')})"
                self._emit(events.FaultDetected(self._gpus.make_finding(event.uuid, sign, text)))

    def _on_kernel_line(self, line: str) -> None:
        sign = log_patterns.classify_kernel_line(line)
        if sign is None:
            return
        finding = Finding(sign.cause, sign.fault_domain, line, xid=sign.xid)
        if sign.xid is not None or sign.cause in _GPU_CAUSES:
            bus = log_patterns.find_pci_address(line)
            uuid = next((r.uuid for r in self._gpus.readings if bus and r.bus == bus), None)
            finding = (
                self._gpus.make_finding(uuid, sign, line)
                if uuid
                else replace(finding, is_other_device=True)
            )
        elif sign.cause.startswith("nvswitch"):
            finding = replace(finding, is_other_device=not self.has_gpus)
        self._emit(events.FaultDetected(finding))

    def _set_driver_finding(self, kind: str, text: str) -> None:
        self._set_findings("driver", [Finding(kind, FaultDomain.NODE, text)])

    def _set_findings(self, source: str, findings: list[Finding]) -> None:
        """Tells of those that are new, and of all that hold."""
        known = {(finding.gpu, finding.kind) for finding in self._active_findings[source]}
        self._active_findings[source] = findings
        for finding in findings:
            if (finding.gpu, finding.kind) not in known:
                self._emit(events.FaultDetected(finding))
        self._emit(events.ActiveFindings(tuple(self._all_findings())))

    def _all_findings(self) -> list[Finding]:
        return [finding for findings in self._active_findings.values() for finding in findings]


def has_nvml() -> bool:
    """Loading the library does not yet touch the driver."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
