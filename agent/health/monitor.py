"""Runs the node's detectors off the event loop, and emits their findings to the core.

The docstring of this package lists the steps for adding a health check.
"""

import asyncio
import contextlib
import ctypes
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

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
from elasticd.agent.core.status_document import GpuHealthName, GpuSection, HealthDescription
from elasticd.agent.health.gpus import GpuDetector, GpuReading
from elasticd.agent.health.host import HostDetector
from elasticd.agent.health.kernel_log import KernelLog
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process import environment
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess, run_command
from elasticd.agent.runtime.ipc import framing, helper_messages
from elasticd.agent.spec import JobSpec

_GPU_INTERVAL_S = 1.0
_HOST_INTERVAL_S = 5.0
_HOST_READ_TIMEOUT_S = 600.0
_NO_GPU_RETRY_S = 60.0
NVML_TIMEOUT_S = 10.0  # one request to a faulty GPU's firmware can take 6 s
_CHECK_TIMEOUT_S = 1.0
_SELF_TEST_TIMEOUT_S = 300.0
_MAX_PENDING_GPU_EVENTS = 100
_MAX_DESCRIBED_FINDINGS = 16
_GPU_KINDS_WITHOUT_XID = ("fallen_off_bus", "gpu_init_failed")


class _NvmlProcess(ManagedProcess):
    """The agent's handle on `nvml_server`.

    At most one request is open, and it stays open after a caller has stopped waiting. Its age
    shows how long the driver has been blocked, and a late reply is still used.
    """

    def __init__(
        self, ipc_server: IpcServer, handle_message: Callable[[framing.IpcMessage], None]
    ) -> None:
        super().__init__(ipc_server)
        self._handle_message = handle_message
        # The first request is sent as soon as the process connects.
        self._requested_at: float | None = time.monotonic()
        self.answered = asyncio.Event()

    @property
    def is_blocked(self) -> bool:
        if self._requested_at is None:
            return False
        return time.monotonic() >= self._requested_at + NVML_TIMEOUT_S

    def request_readings(self) -> None:
        if self._requested_at is None:
            self._requested_at = time.monotonic()
            self.answered.clear()
            self.send(helper_messages.ReadGpus())

    def on_connect(self, channel: IpcChannel) -> None:
        channel.send(helper_messages.ReadGpus())

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        self._handle_message(message)
        if isinstance(message, helper_messages.GpuReadings):
            self._requested_at = None
            self.answered.set()

    def on_gone(self) -> None:
        self.answered.set()


class HealthMonitor:
    """Polls the GPUs and the host, follows the kernel log, and runs the self-test."""

    def __init__(
        self,
        spec: JobSpec,
        ipc_server: IpcServer,
        logs: LogRouter,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._spec = spec
        self._policy = spec.rendezvous.health or HealthPolicy()
        self._ipc_server = ipc_server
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
        self._pending_gpu_events: deque[helper_messages.GpuEvent] = deque(
            maxlen=_MAX_PENDING_GPU_EVENTS
        )

    @property
    def has_gpus(self) -> bool:
        return bool(self._gpus.readings)

    @property
    def gpu_readings(self) -> list[GpuReading]:
        """The latest readings, or none while the driver does not answer and they are stale."""
        return [] if self._active_findings["driver"] else self._gpus.readings

    @property
    def host_metrics(self) -> dict[str, float]:
        return dict(self._host.metrics)

    def set_policy(self, policy: HealthPolicy) -> None:
        self._policy = policy

    async def watch_gpus(self) -> None:
        while self._has_nvml:
            await self._read_gpus(_GPU_INTERVAL_S)
            # Poll rarely while no GPU is listed, but wake up if NVML's first answer comes late.
            await wait_for_event(self._found_gpus, _NO_GPU_RETRY_S)
            await asyncio.sleep(_GPU_INTERVAL_S)

    async def watch_host(self) -> None:
        while True:
            try:
                findings = await run_in_thread(
                    self._host.read, _HOST_READ_TIMEOUT_S, "checking the host"
                )
            except TimeoutError:
                return  # each further check would leave another thread stuck
            self._set_findings("host", findings)
            await asyncio.sleep(_HOST_INTERVAL_S)

    async def run_check(self) -> None:
        """Reads the kernel log and the GPUs now, to find the cause of a worker's failure."""
        self._kernel_log.read()
        if self.has_gpus:
            await self._read_gpus(_CHECK_TIMEOUT_S)
        self._emit(events.HealthChecked())

    async def run_self_test(self, number: int) -> None:
        """Reports all active findings again, and runs the `--self-test` command."""
        if self._has_nvml:
            await self._read_gpus(NVML_TIMEOUT_S)
        for finding in self._all_findings():
            self._emit(events.FaultDetected(finding))
        if command := self._spec.self_test:
            routes = self._logs.helper_routes("self-test")
            problem = await run_command(
                self._ipc_server, command, self._spec.env, routes, _SELF_TEST_TIMEOUT_S
            )
            if problem:
                finding = Finding("self_test", FaultDomain.NODE, f"the self-test {problem}")
                self._emit(events.FaultDetected(finding))
        self._emit(events.SelfTestFinished(number))

    @contextlib.asynccontextmanager
    async def pause_nvml(self) -> AsyncIterator[None]:
        """Stops the NVML helper for a while, because a GPU that is open cannot be reset."""
        async with self._nvml_pause_lock:
            await self._stop_nvml_process()
            yield

    def is_gpu_busy(self, local_rank: int) -> bool | None:
        """Returns None if the GPU's utilization is unknown."""
        readings = self.gpu_readings
        utilization = readings[local_rank].utilization if local_rank < len(readings) else None
        return None if utilization is None else utilization > 0.05

    def describe(self, quarantine: Quarantine | None) -> HealthDescription:
        gpus = [self._describe_gpu(reading, quarantine) for reading in self._gpus.readings]
        findings = self._all_findings()[:_MAX_DESCRIBED_FINDINGS]
        return {
            "gpus": gpus if self._are_gpus_listed else None,
            "kernel_log": "ok" if self._kernel_log.is_readable else "unknown",
            "findings": [finding.text for finding in findings],
        }

    async def close(self) -> None:
        self._has_nvml = False
        self._kernel_log.close()
        await self._stop_nvml_process()

    def _describe_gpu(self, reading: GpuReading, quarantine: Quarantine | None) -> GpuSection:
        return {
            "uuid": reading.uuid,
            "health": self._gpu_health(reading, quarantine),
            "celsius": reading.celsius,
            "sm_mhz": reading.sm_mhz,
            "watts": reading.watts,
            "utilization": reading.utilization,
            "memory_used": reading.memory_used,
        }

    def _gpu_health(self, reading: GpuReading, quarantine: Quarantine | None) -> GpuHealthName:
        findings = [f for f in self._active_findings["gpus"] if f.gpu == reading.uuid]
        is_fatal = any(self._policy.action_for(f) is FaultAction.QUARANTINE for f in findings)
        if reading.lost_reason or is_fatal or (quarantine and quarantine.gpu == reading.uuid):
            return "failed"
        if self._active_findings["driver"] or not (findings or reading.has_fault_data):
            return "unknown"
        return "degraded" if any(f.kind != "gpu_memory_full" for f in findings) else "ok"

    async def _read_gpus(self, timeout_s: float) -> None:
        if self._nvml_pause_lock.locked():
            async with self._nvml_pause_lock:
                pass
        process = self._nvml_process
        # A blocked helper is not replaced, because its successor would block too.
        if process is None or process.gone.is_set():
            process = self._nvml_process = _NvmlProcess(self._ipc_server, self._on_nvml_message)
            argv = environment.helper_argv("elasticd.agent.health.nvml_server")
            with contextlib.suppress(OSError):  # reported below, as a helper that has exited
                await process.start(argv, self._spec.env, self._logs.helper_routes("sensor"))
        process.request_readings()
        await wait_for_event(process.answered, timeout_s)
        if process.exit_info and process is self._nvml_process:
            text = f"the helper process that reads NVML has exited ({process.last_stderr_line()})"
            self._set_driver_finding("no_driver", text)
        elif process.is_blocked:
            text = f"NVML has not answered for {NVML_TIMEOUT_S:.0f} s"
            self._set_driver_finding("driver_blocked", text)

    async def _stop_nvml_process(self) -> None:
        process = self._nvml_process
        self._nvml_process = None
        if process:
            await process.kill()

    def _on_nvml_message(self, message: framing.IpcMessage) -> None:
        if isinstance(message, helper_messages.GpuEvent):
            self._pending_gpu_events.append(message)
        elif isinstance(message, helper_messages.GpuReadings):
            self._on_gpu_readings(message)
        # An event can arrive before the first readings, which say which worker uses its GPU.
        while self.has_gpus and self._pending_gpu_events:
            event = self._pending_gpu_events.popleft()
            match = log_patterns.classify_xid(event.xid)
            if any(reading.uuid == event.uuid for reading in self._gpus.readings):
                text = f"Xid {event.xid} ({match.cause.replace('_', ' ')})"
                self._emit(events.FaultDetected(self._gpus.make_finding(event.uuid, match, text)))

    def _on_gpu_readings(self, message: helper_messages.GpuReadings) -> None:
        if message.problem:
            self._set_driver_finding("no_driver", f"NVML cannot list the GPUs ({message.problem})")
            return
        # MIG instances are not matched to their GPUs, so the status shows the GPUs as unknown.
        self._are_gpus_listed = "MIG-" not in self._spec.env.get("CUDA_VISIBLE_DEVICES", "")
        self._active_findings["driver"] = []
        readings = msgspec.convert(message.readings, list[GpuReading])
        self._set_findings("gpus", self._gpus.update(readings))
        if self.has_gpus:
            self._found_gpus.set()

    def _on_kernel_line(self, line: str) -> None:
        match = log_patterns.classify_kernel_line(line)
        if match is None:
            return
        finding = Finding(match.cause, match.fault_domain, line, xid=match.xid)
        if match.xid is not None or match.cause in _GPU_KINDS_WITHOUT_XID:
            bus = log_patterns.find_pci_address(line)
            uuid = next((gpu.uuid for gpu in self._gpus.readings if bus and gpu.bus == bus), None)
            if uuid:
                finding = self._gpus.make_finding(uuid, match, line)
            else:
                finding = replace(finding, is_other_device=True)
        elif match.cause.startswith("nvswitch"):
            finding = replace(finding, is_other_device=not self.has_gpus)
        self._emit(events.FaultDetected(finding))

    def _set_driver_finding(self, kind: str, text: str) -> None:
        self._set_findings("driver", [Finding(kind, FaultDomain.NODE, text)])

    def _set_findings(self, source: str, findings: list[Finding]) -> None:
        """Replaces one detector's findings. Emits each new one, and then all active ones."""
        known = {(finding.gpu, finding.kind) for finding in self._active_findings[source]}
        self._active_findings[source] = findings
        for finding in findings:
            if (finding.gpu, finding.kind) not in known:
                self._emit(events.FaultDetected(finding))
        self._emit(events.ActiveFindings(tuple(self._all_findings())))

    def _all_findings(self) -> list[Finding]:
        return [finding for findings in self._active_findings.values() for finding in findings]


def has_nvml() -> bool:
    """Returns whether the NVML library loads. Loading it cannot block on the driver."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
