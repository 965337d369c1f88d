"""The store host, as a real process."""

import asyncio
import contextlib
import datetime
import socket
import types

import psutil
import pytest
from torch.distributed import TCPStore

from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.logs.pump import OutputRoute
from elasticd.agent.process.ipc_server import IpcServer
from elasticd.agent.spec import RendezvousSpec, WorkerStoreServer
from elasticd.agent.workers.tcp_store import TCPStoreHost

# Aborts a process that loads torch's native extension without the rest of torch.
ABORTS_A_BARE_LOAD = """
import os, resource, sys
def check(event, args):
    if event == "import" and args[0] == "torch._C" and sys.modules["torch"].__spec__ is None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
sys.addaudithook(check)
"""


@contextlib.asynccontextmanager
async def store_host(job=None):
    """Yields a store host, and the names of the logs of the processes that it has started."""
    started = []

    def helper_routes(name):
        started.append(name)
        return [OutputRoute(), OutputRoute()]

    ipc_server = IpcServer()
    logs = types.SimpleNamespace(helper_routes=helper_routes)
    host = TCPStoreHost(ipc_server, logs, pytest.fail, job)
    try:
        yield host, started
    finally:
        await host.close()
        ipc_server.close()


@pytest.mark.parametrize(
    ("backend", "node_rank", "expected"),
    [("static", 1, []), ("static", 0, ["store"]), ("c10d", 1, ["store"])],
)
def test_only_a_node_that_may_get_node_rank_0_starts_it_ahead(backend, node_rank, expected):
    async def run():
        settings = JobSettings(nnodes=(2, 2), rdzv_backend=backend)
        async with store_host() as (host, started):
            await host.start_ahead(RendezvousSpec("job", "a", settings, node_rank=node_rank))
            assert started == expected

    asyncio.run(run())


def test_a_fixed_port_is_served_again_by_the_same_process():
    async def run():
        async with store_host() as (host, started):
            port = host.open_port("127.0.0.1", 0)
            await host.serve_workers()
            process = await host.ensure_started()
            while not process.channels:
                assert not process.gone.is_set(), process.last_stderr_line()
                await asyncio.sleep(0.01)
            assert host.open_port("127.0.0.1", port) == port
            await host.serve_workers()  # returns once the new store is running
            connections = psutil.Process(process.pid).net_connections()
            listening = {c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN}
            assert (listening, started) == ({port}, ["store"])

    asyncio.run(run())


def test_a_build_whose_extension_aborts_alone_is_served_on_the_same_socket(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ABORTS_A_BARE_LOAD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def run():
        async with store_host() as (host, started):
            port = host.open_port("127.0.0.1", 0)
            await host.serve_workers()
            timeout = datetime.timedelta(seconds=60)
            client = await asyncio.to_thread(TCPStore, "127.0.0.1", port, timeout=timeout)
            assert (client.add("key", 1), started) == (1, ["store", "store"])

    asyncio.run(run())


def test_no_socket_accepts_an_early_rank_if_rank_0_serves_the_store():
    entrypoint = types.SimpleNamespace(store_server=WorkerStoreServer.RANK_0)

    async def main():
        async with store_host(types.SimpleNamespace(entrypoint=entrypoint)) as (host, started):
            socket.create_server(("127.0.0.1", host.open_port("127.0.0.1", 0))).close()
            await host.serve_workers()
            assert started == []

    asyncio.run(main())
