"""Runs the node's detectors, each where it can block without harm, and passes on what they find."""

import asyncio
import contextlib
import ctypes
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.core import events, signs
from elasticd.agent.core.faults import Finding, HealthPolicy, Quarantine, Remedy
from elasticd.agent.core.signs import Blame
from elasticd.agent.guest import wire
from elasticd.agent.health.gpus import GpuDetector, Reading
from elasticd.agent.health.host import HostDetector
from elasticd.agent.health.kernel_log import KernelLog
from elasticd.agent.offload import happens, in_thread
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import environment
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.process import Process, run_command

_GPU_S, _HOST_S = 1.0, 5.0
_NO_GPU_S = 60.0
BLOCKED_S = 10.0  # a single request to a sick GPU's firmware waits 6 s
_CHECK_S = 1.0
_SELF_TEST_S = 300.0
_READINGS = TypeAdapter(list[Reading])
_SHOWN = ("celsius", "sm_mhz", "watts", "utilization", "memory_used")
_OF_A_GPU = ("fallen_off_bus", "gpu_init_failed")


class _Sensor(Process):
    def __init__(self, switchboard: Switchboard, hear: Callable[[wire.Message], None]) -> None:
        super().__init__(switchboard)
        self._hear = hear
        self.asked_at: float | None = time.monotonic()
        self.answered = asyncio.Event()

    def ask(self) -> None:
        if self.asked_at is None:
            self.asked_at = time.monotonic()
            self.answered.clear()
            self.send(wire.ReadGpus())

    def on_connect(self, channel: Channel) -> None:
        channel.send(wire.ReadGpus())

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        self._hear(message)
        if isinstance(message, wire.GpuReadings):
            self.asked_at = None
            self.answered.set()

    def on_gone(self) -> None:
        self.answered.set()


class Monitor:
    def __init__(
        self,
        spec: JobSpec,
        switchboard: Switchboard,
        logs: Logs,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._spec = spec
        self._policy = spec.cluster.health or HealthPolicy()
        self._switchboard = switchboard
        self._logs = logs
        self._emit = emit
        self._gpus = GpuDetector(spec.workers)
        self._host = HostDetector(logs.root, spec.sysfs)
        self._kernel = KernelLog(spec.kernel_log, self._hear_kernel)
        self._sensor: _Sensor | None = None
        self._has_nvml = spec.env.get("CUDA_VISIBLE_DEVICES") != "" and has_nvml()
        self._is_listed = not self._has_nvml
        self._found_gpus = asyncio.Event()
        self._sensor_wanted = asyncio.Lock()
        self._standing: dict[str, list[Finding]] = {"gpus": [], "driver": [], "host": []}
        self._early: list[wire.GpuEvent] = []

    @property
    def has_gpus(self) -> bool:
        return bool(self._gpus.readings)

    @property
    def readings(self) -> list[Reading]:
        """None while the driver does not answer: the last ones would pass for new."""
        return [] if self._standing["driver"] else self._gpus.readings

    @property
    def host_figures(self) -> dict[str, float]:
        return dict(self._host.figures)

    async def watch_gpus(self) -> None:
        while self._has_nvml:
            await self._read_gpus(_GPU_S)
            await happens(self._found_gpus, _NO_GPU_S)  # NVML's first answer may come late
            await asyncio.sleep(_GPU_S)

    async def watch_host(self) -> None:
        while True:
            try:
                self._stand("host", await in_thread(self._host.read, 600, "reading the host"))
            except TimeoutError:
                return  # one stuck thread is enough
            await asyncio.sleep(_HOST_S)

    async def check(self) -> None:
        self._kernel.read()
        if self.has_gpus:
            await self._read_gpus(_CHECK_S)
        self._emit(events.Checked())

    async def self_test(self, number: int) -> None:
        if self._has_nvml:
            await self._read_gpus(BLOCKED_S)
        for finding in self._all_standing():
            self._emit(events.Found(finding))
        if command := self._spec.self_test:
            routes, env = self._logs.helper_routes("self-test"), self._spec.env
            if problem := await run_command(self._switchboard, command, env, routes, _SELF_TEST_S):
                self._emit(
                    events.Found(Finding("self_test", Blame.NODE, f"the self-test {problem}"))
                )
        self._emit(events.Tested(number))

    @contextlib.asynccontextmanager
    async def letting_go(self) -> AsyncIterator[None]:
        """A GPU cannot be reset while anything has it open."""
        async with self._sensor_wanted:
            await self._stop_sensor()
            yield

    def is_busy(self, local_rank: int) -> bool | None:
        readings = self.readings[local_rank : local_rank + 1]
        load = readings[0].utilization if readings else None
        return None if load is None else load > 0.05

    def describe(self, quarantine: Quarantine | None) -> dict[str, Any]:
        gpus = [self._describe(reading, quarantine) for reading in self._gpus.readings]
        return {
            "gpus": gpus if self._is_listed else None,
            "kernel_log": "ok" if self._kernel.is_readable else "unknown",
            "findings": [finding.text for finding in self._all_standing()][:16],
        }

    async def close(self) -> None:
        self._has_nvml = False
        self._kernel.close()
        await self._stop_sensor()

    def _describe(self, reading: Reading, quarantine: Quarantine | None) -> dict[str, Any]:
        own = [finding for finding in self._standing["gpus"] if finding.gpu == reading.uuid]
        is_fatal = any(self._policy.remedy(finding) is Remedy.QUARANTINE for finding in own)
        if reading.lost or is_fatal or (quarantine and quarantine.gpu == reading.uuid):
            health = "failed"
        elif self._standing["driver"] or not (own or reading.is_known):
            health = "unknown"
        else:
            health = "degraded" if any(f.kind != "gpu_memory_full" for f in own) else "ok"
        return {"uuid": reading.uuid, "health": health} | {f: getattr(reading, f) for f in _SHOWN}

    async def _read_gpus(self, patience_s: float) -> None:
        if self._sensor_wanted.locked():
            async with self._sensor_wanted:
                pass
        sensor = self._sensor
        if sensor is None or sensor.gone.is_set():  # one that is stuck is never replaced
            self._sensor = sensor = _Sensor(self._switchboard, self._hear_sensor)
            argv = environment.helper_argv("elasticd.agent.health.sensor")
            with contextlib.suppress(OSError):  # it then shows as one that has died
                await sensor.start(argv, self._spec.env, self._logs.helper_routes("sensor"))
        sensor.ask()
        await happens(sensor.answered, patience_s)
        if sensor.exit and sensor is self._sensor:
            self._stand_for_driver("no_driver", f"the GPU sensor died ({sensor.last_line()})")
        elif sensor.asked_at and time.monotonic() >= sensor.asked_at + BLOCKED_S:
            self._stand_for_driver("driver_blocked", f"NVML has not answered for {BLOCKED_S:.0f} s")

    async def _stop_sensor(self) -> None:
        sensor, self._sensor = self._sensor, None
        if sensor:
            await sensor.kill()

    def _hear_sensor(self, message: wire.Message) -> None:
        if isinstance(message, wire.GpuEvent):
            self._early = [*self._early[-100:], message]
        elif isinstance(message, wire.GpuReadings) and message.problem:
            self._stand_for_driver("no_driver", f"NVML cannot list the GPUs ({message.problem})")
        elif isinstance(message, wire.GpuReadings):
            has_mig = "MIG-" in self._spec.env.get("CUDA_VISIBLE_DEVICES", "")
            self._is_listed, self._standing["driver"] = not has_mig, []
            self._stand("gpus", self._gpus.update(_READINGS.validate_python(message.readings)))
            if self.has_gpus:
                self._found_gpus.set()
        while self.has_gpus and self._early:
            event = self._early.pop(0)
            sign = signs.of_xid(event.xid)
            if any(reading.uuid == event.uuid for reading in self._gpus.readings):
                text = f"Xid {event.xid} ({sign.cause.replace('_', ' ')})"
                self._emit(events.Found(self._gpus.finding(event.uuid, sign, text)))

    def _hear_kernel(self, line: str) -> None:
        sign = signs.of_kernel_line(line)
        if sign is None:
            return
        finding = Finding(sign.cause, sign.blame, line, xid=sign.xid)
        if sign.xid is not None or sign.cause in _OF_A_GPU:
            bus = signs.bus_in(line)
            uuid = next((r.uuid for r in self._gpus.readings if bus and r.bus == bus), None)
            finding = (
                self._gpus.finding(uuid, sign, line) if uuid else replace(finding, foreign=True)
            )
        elif sign.cause.startswith("nvswitch"):
            finding = replace(finding, foreign=not self.has_gpus)
        self._emit(events.Found(finding))

    def _stand_for_driver(self, kind: str, text: str) -> None:
        self._stand("driver", [Finding(kind, Blame.NODE, text)])

    def _stand(self, source: str, findings: list[Finding]) -> None:
        """Tells of those that are new, and of all that hold."""
        known = {(finding.gpu, finding.kind) for finding in self._standing[source]}
        self._standing[source] = findings
        for finding in findings:
            if (finding.gpu, finding.kind) not in known:
                self._emit(events.Found(finding))
        self._emit(events.Ailing(tuple(self._all_standing())))

    def _all_standing(self) -> list[Finding]:
        return [finding for findings in self._standing.values() for finding in findings]


def has_nvml() -> bool:
    """Loading the library does not yet touch the driver."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
