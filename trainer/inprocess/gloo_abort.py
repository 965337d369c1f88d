"""Unblocks a rank that waits in a gloo collective, by shutting down gloo's sockets.

gloo's own `abort` does not release such a rank. Each gloo group has a thread that polls all of its
connections and no others. /proc shows which epoll instance that thread waits on, and which sockets
the instance watches.
"""

import contextlib
import os
import re
import socket
import time
from pathlib import Path

_THREAD_NAME = "gloo_tcp_loop"
_MAX_ATTEMPTS = 200  # to catch the thread inside `epoll_wait`, where it nearly always is


def shut_down_connections() -> None:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has ended, or /proc lacks these files
            if (task / "comm").read_text().strip() != _THREAD_NAME:
                continue
            if epoll := _find_epoll_fd(task):
                watched = Path(f"/proc/self/fdinfo/{epoll}").read_text()
                for fd, inode in re.findall(r"tfd: *(\d+).* ino:([0-9a-f]+)", watched):
                    _shut_down_fd(int(fd), int(inode, 16))


def _find_epoll_fd(task: Path) -> int | None:
    for _ in range(_MAX_ATTEMPTS):
        syscall = (task / "syscall").read_text().split()  # its number, and then its arguments
        with contextlib.suppress(OSError, IndexError):
            fd = int(syscall[1], 16)
            if os.readlink(f"/proc/self/fd/{fd}") == "anon_inode:[eventpoll]":
                return fd
        time.sleep(0.001)
    return None


def _shut_down_fd(fd: int, inode: int) -> None:
    with contextlib.suppress(OSError):
        copy = os.dup(fd)
        try:
            if os.fstat(copy).st_ino == inode:  # the descriptor may have been reused meanwhile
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
