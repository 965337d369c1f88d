"""The store host's process: serves torch's own TCPStore, so that the agent need not load torch."""

import contextlib
import os
import socket
from typing import Any

from elasticd.agent.runtime import torch_private
from elasticd.agent.runtime.ipc import helper_messages
from elasticd.agent.runtime.ipc.connection import IpcConnection


def main() -> None:
    store_class = torch_private.load_tcp_store_class()
    agent = IpcConnection.connect_to_agent()
    stores: dict[str, object] = {}
    with contextlib.suppress(ConnectionError):
        while True:
            order, fds = agent.receive(None)
            if isinstance(order, helper_messages.ServeTCPStore):
                stores.pop(order.purpose, None)
                stores[order.purpose] = start_tcp_store(store_class, order.port, fds[0])
                agent.send(helper_messages.TCPStoreReady())
    os._exit(0)


def start_tcp_store(store_class: Any, port: int, listener: int) -> Any:
    """Takes the descriptor over."""
    with socket.fromfd(listener, socket.AF_INET6, socket.SOCK_STREAM) as sock:
        host = sock.getsockname()[0]
    # The server is its own first client.
    host = "127.0.0.1" if host in ("::", "0.0.0.0") else host
    return store_class(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
