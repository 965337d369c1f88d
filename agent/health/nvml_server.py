"""The process that talks to NVML. A sick driver can hold it beyond SIGKILL, but not the agent."""

import contextlib
import os
import threading
import time

import msgspec

from elasticd.agent.health import nvml
from elasticd.agent.runtime.ipc import helper_messages
from elasticd.agent.runtime.ipc.connection import IpcConnection

_WAIT_MS = 5000


def main() -> None:
    agent = IpcConnection.connect_to_agent()
    gpus: list[nvml.Gpu] | None = None
    with contextlib.suppress(ConnectionError):
        while True:
            agent.receive(None)
            try:
                gpus = _open_gpus(agent) if gpus is None else gpus
            except OSError as error:  # as just after a reset, so it is tried again
                agent.send(helper_messages.GpuReadings([], str(error)))
            else:
                agent.send(
                    helper_messages.GpuReadings(
                        [msgspec.to_builtins(gpu.read()) for gpu in gpus], ""
                    )
                )
    os._exit(0)


def _open_gpus(agent: IpcConnection) -> list[nvml.Gpu]:
    gpus = nvml.open_visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if gpus and (events := nvml.NvmlEventSet(gpus)):
        threading.Thread(target=_forward_events, args=(events, agent), daemon=True).start()
    return gpus


def _forward_events(events: nvml.NvmlEventSet, agent: IpcConnection) -> None:
    while True:
        try:
            for uuid, kind, data in events.poll(_WAIT_MS):
                agent.send(helper_messages.GpuEvent(uuid, data if kind == nvml.XID else 48))
        except OSError:
            time.sleep(1)  # a lost GPU fails each wait at once, and the readings tell of it
