"""Speaks to systemd: see sd_notify(3) and sd_listen_fds(3). Without systemd it does nothing."""

import contextlib
import logging
import os
import socket
from collections.abc import Sequence

log = logging.getLogger(__name__)

_LISTEN_FDS_START = 3
_SEND_TIMEOUT_S = 0.5
_SYSTEMD_ENV_VARS = (
    *("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"),
    *("LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES"),
)


class SystemdNotifier:
    """Takes systemd's variables out of the environment, so that no worker speaks for us."""

    def __init__(self) -> None:
        given, me = {name: os.environ.pop(name, "") for name in _SYSTEMD_ENV_VARS}, str(os.getpid())
        address, period = given["NOTIFY_SOCKET"], given["WATCHDOG_USEC"]
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = period.isdecimal() and given["WATCHDOG_PID"] in ("", me)
        self.watchdog_s = int(period) / 1e6 if is_watched else None
        count = int(given["LISTEN_FDS"] or 0) if given["LISTEN_PID"] == me else 0
        fds = range(_LISTEN_FDS_START, _LISTEN_FDS_START + count)
        self.stored_fds = dict(zip(given["LISTEN_FDNAMES"].split(":"), fds, strict=False))
        for fd in fds:
            os.set_inheritable(fd, False)

    def send(self, *assignments: str, fds: Sequence[int] = ()) -> bool:
        if self._address:
            kind = socket.SOCK_DGRAM
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as sock:
                sock.settimeout(_SEND_TIMEOUT_S)
                sock.connect(self._address)
                socket.send_fds(sock, ["\n".join(assignments).encode(errors="replace")], fds)
                return True
        return not self._address

    def update_fd_store(self, name: str, fd: int | None) -> None:
        if fd is None:
            self.send("FDSTOREREMOVE=1", f"FDNAME={name}")
        elif not self.send("FDSTORE=1", "FDPOLL=0", f"FDNAME={name}", fds=[fd]):
            log.warning("systemd did not take a snapshot's memory: it would not survive a crash")
