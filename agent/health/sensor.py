"""The process that talks to NVML. A sick driver can hold it beyond SIGKILL, but not the agent."""

import contextlib
import os
import threading
import time
from dataclasses import asdict

from elasticd.agent.guest import wire
from elasticd.agent.guest.connection import Connection
from elasticd.agent.health import nvml

_WAIT_MS = 5000


def main() -> None:
    agent = Connection.to_agent()
    gpus: list[nvml.Gpu] | None = None
    with contextlib.suppress(ConnectionError):
        while True:
            agent.receive(None)
            try:
                gpus = _open(agent) if gpus is None else gpus
            except OSError as error:  # as just after a reset, so it is tried again
                agent.send(wire.GpuReadings([], str(error)))
            else:
                agent.send(wire.GpuReadings([asdict(gpu.read()) for gpu in gpus], ""))
    os._exit(0)


def _open(agent: Connection) -> list[nvml.Gpu]:
    gpus = nvml.job_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if gpus and (events := nvml.Events(gpus)):
        threading.Thread(target=_relay, args=(events, agent), daemon=True).start()
    return gpus


def _relay(events: nvml.Events, agent: Connection) -> None:
    while True:
        try:
            for uuid, kind, data in events.take(_WAIT_MS):
                agent.send(wire.GpuEvent(uuid, data if kind == nvml.XID else 48))
        except OSError:
            time.sleep(1)  # a lost GPU fails each wait at once, and the readings tell of it
