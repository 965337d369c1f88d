"""What the agent sees of a worker from outside."""

import os
import socket

from elasticd.agent.workers import process_stats


def test_a_download_counts_as_io_although_it_touches_no_file():
    def io_bytes():
        return process_stats.sample_process_trees({0: os.getpid()})[0].io_bytes

    size = 50_000_000
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as loader,
    ):
        before = io_bytes()
        for _ in range(size // 10_000):
            sender.sendall(bytes(10_000))
            loader.recv(10_000, socket.MSG_WAITALL)
        assert io_bytes() - before >= size
