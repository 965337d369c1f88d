"""The helper process that reads NVML for the agent.

A faulty driver can block a process so that even SIGKILL does not end it, so the agent never
calls NVML itself.
"""

import contextlib
import os
import threading
import time

import msgspec

from elasticd.agent.health import nvml
from elasticd.agent.runtime.ipc import helper_messages
from elasticd.agent.runtime.ipc.connection import IpcConnection

_WAIT_MS = 5000
_DOUBLE_BIT_ECC_XID = 48


def main() -> None:
    agent = IpcConnection.connect_to_agent()
    gpus: list[nvml.Gpu] | None = None
    with contextlib.suppress(ConnectionError):
        while True:
            agent.receive(None)
            try:
                gpus = _open_gpus(agent) if gpus is None else gpus
            except OSError as error:  # common just after a GPU reset; the next request retries
                agent.send(helper_messages.GpuReadings([], str(error)))
            else:
                readings = [msgspec.to_builtins(gpu.read()) for gpu in gpus]
                agent.send(helper_messages.GpuReadings(readings, problem=""))
    os._exit(0)


def _open_gpus(agent: IpcConnection) -> list[nvml.Gpu]:
    gpus = nvml.open_visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if gpus and (events := nvml.NvmlEventSet(gpus)):
        threading.Thread(target=_forward_events, args=(events, agent), daemon=True).start()
    return gpus


def _forward_events(events: nvml.NvmlEventSet, agent: IpcConnection) -> None:
    while True:
        try:
            for uuid, event_type, data in events.poll(_WAIT_MS):
                xid = data if event_type == nvml.XID else _DOUBLE_BIT_ECC_XID
                agent.send(helper_messages.GpuEvent(uuid, xid))
        except OSError:
            # With a lost GPU, each wait fails immediately. The readings report the loss.
            time.sleep(1)
