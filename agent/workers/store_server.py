"""The store host's process: serves torch's own TCPStore, so that the agent need not load torch."""

import contextlib
import os
import socket

from torch.distributed import TCPStore

from elasticd.agent.guest import wire
from elasticd.agent.guest.connection import Connection


def main() -> None:
    agent = Connection.to_agent()
    stores: dict[str, TCPStore] = {}
    with contextlib.suppress(ConnectionError):
        while True:
            order, fds = agent.receive(None)
            if isinstance(order, wire.HostStore):
                stores.pop(order.purpose, None)
                stores[order.purpose] = serve(order.port, fds[0])
                agent.send(wire.StoreReady())
    os._exit(0)


def serve(port: int, listener: int) -> TCPStore:
    """Takes the descriptor over."""
    with socket.fromfd(listener, socket.AF_INET6, socket.SOCK_STREAM) as sock:
        host = sock.getsockname()[0]
    # The server is its own first client.
    host = "127.0.0.1" if host in ("::", "0.0.0.0") else host
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
