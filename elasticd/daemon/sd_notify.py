"""The sd_notify(3) and sd_listen_fds(3) protocols. Without systemd, these calls do nothing."""

import contextlib
import logging
import os
import socket
from collections.abc import Sequence

log = logging.getLogger(__name__)

_LISTEN_FDS_START = 3
_SEND_TIMEOUT_S = 0.5
_SYSTEMD_ENV_VARS = (
    "NOTIFY_SOCKET",
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_FDNAMES",
)


class SystemdNotifier:
    """Removes systemd's variables from the environment, so that workers cannot notify systemd."""

    def __init__(self) -> None:
        env = {name: os.environ.pop(name, "") for name in _SYSTEMD_ENV_VARS}
        pid = str(os.getpid())
        address = env["NOTIFY_SOCKET"]
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = env["WATCHDOG_USEC"].isdecimal() and env["WATCHDOG_PID"] in ("", pid)
        self.watchdog_s = int(env["WATCHDOG_USEC"]) / 1e6 if is_watched else None
        fd_count = int(env["LISTEN_FDS"] or 0) if env["LISTEN_PID"] == pid else 0
        fds = range(_LISTEN_FDS_START, _LISTEN_FDS_START + fd_count)
        self.stored_fds = dict(zip(env["LISTEN_FDNAMES"].split(":"), fds, strict=False))
        for fd in fds:
            os.set_inheritable(fd, False)

    def send(self, *assignments: str, fds: Sequence[int] = ()) -> bool:
        """Returns False if systemd expects notifications but this one could not be sent."""
        if not self._address:
            return True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(_SEND_TIMEOUT_S)
            sock.connect(self._address)
            socket.send_fds(sock, ["\n".join(assignments).encode(errors="replace")], fds)
            return True
        return False

    def update_fd_store(self, name: str, fd: int | None) -> None:
        """Adds a descriptor to systemd's descriptor store, or removes it if `fd` is None."""
        if fd is None:
            self.send("FDSTOREREMOVE=1", f"FDNAME={name}")
        elif not self.send("FDSTORE=1", "FDPOLL=0", f"FDNAME={name}", fds=[fd]):
            log.warning(
                "cannot pass a snapshot buffer to systemd, so that snapshot would not survive a "
                "crash of the daemon"
            )
