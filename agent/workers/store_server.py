"""The store host's process: serves torch's own TCPStore, so that the agent need not load torch."""

import contextlib
import os

from torch.distributed import TCPStore

from elasticd.agent.guest import wire


def main() -> None:
    agent = wire.Connection.to_agent()
    stores: list[TCPStore] = []
    with contextlib.suppress(ConnectionError):
        while True:
            order, fds = agent.receive(None)
            if isinstance(order, wire.HostStore):
                stores.clear()
                stores.append(_serve(order.port, fds[0]))
                agent.send(wire.StoreReady())
    os._exit(0)


def _serve(port: int, listener: int) -> TCPStore:
    return TCPStore(
        "localhost", port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
