"""Releases a rank that waits in gloo, where `abort` does nothing, by shutting its sockets down.

Each gloo group has a thread that polls all its connections and no others. The kernel says which
epoll instance that thread waits on, and what is in it.
"""

import contextlib
import os
import re
import socket
import time
from pathlib import Path

_THREAD_NAME = "gloo_tcp_loop"
_MAX_ATTEMPTS = 200  # the thread has to be caught waiting, as it nearly always is


def shut_down_connections() -> None:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has ended, or /proc says less here
            if (task / "comm").read_text().strip() == _THREAD_NAME and (
                epoll := _find_epoll_fd(task)
            ):
                watched = Path(f"/proc/self/fdinfo/{epoll}").read_text()
                for fd, inode in re.findall(r"tfd: *(\d+).* ino:([0-9a-f]+)", watched):
                    _shut_down_fd(int(fd), int(inode, 16))


def _find_epoll_fd(task: Path) -> int | None:
    for _ in range(_MAX_ATTEMPTS):
        call = (task / "syscall").read_text().split()
        with contextlib.suppress(OSError, IndexError):
            if os.readlink(f"/proc/self/fd/{(fd := int(call[1], 16))}") == "anon_inode:[eventpoll]":
                return fd
        time.sleep(0.001)
    return None


def _shut_down_fd(fd: int, inode: int) -> None:
    with contextlib.suppress(OSError):
        copy = os.dup(fd)
        try:
            if os.fstat(copy).st_ino == inode:  # the number may be another file's by now
                _shut_down_connection(copy)
        finally:
            os.close(copy)


def _shut_down_connection(fd: int) -> None:
    sock = socket.socket(fileno=fd)
    try:
        if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            sock.shutdown(socket.SHUT_RDWR)
    finally:
        sock.detach()
