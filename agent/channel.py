"""The agent's end of its connections to the processes that it started. Nothing here blocks."""

import asyncio
import logging
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence

from elasticd.agent.guest import wire
from elasticd.agent.guest.connection import Connection

log = logging.getLogger(__name__)

Receiver = Callable[[wire.Message, list[int]], None]

_MAX_UNSENT = 256
_MESSAGES_A_TURN = 512
_HELLO_S = 60.0


def is_ours(sock: socket.socket) -> bool:
    """Is this user at the other end? An abstract socket has no permissions."""
    _, uid, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


class Channel:
    """The receiver owns the descriptors that it is given."""

    def __init__(self, sock: socket.socket, receiver: Receiver | None = None) -> None:
        self.receiver: Receiver = receiver or (lambda _, fds: wire.close_all(fds))
        self.on_close: Callable[[], None] = lambda: None
        self.closed = False
        self._connection = Connection(sock)
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock, self.read)

    def send(self, message: wire.Message, fds: Sequence[int] = ()) -> None:
        """The caller keeps its descriptors. A peer that has stopped reading is cut off."""
        if len(self._unsent) >= _MAX_UNSENT:
            self.close()
        if not self.closed:
            self._unsent.append((wire.encode(message, len(fds)), [os.dup(fd) for fd in fds]))
            self._write()

    def read(self) -> None:
        """Delivers what has arrived."""
        for _ in range(_MESSAGES_A_TURN):
            try:
                packet = None if self.closed else self._connection.poll()
            except OSError as error:
                if isinstance(error, wire.WireError):
                    log.warning("dropped a connection from one of the job's processes: %s", error)
                return self.close()
            if packet is None:
                return None
            self.receiver(*packet)
        self._loop.call_soon(self.read)
        return None

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._connection.socket)
        self._loop.remove_writer(self._connection.socket)
        self._connection.close()
        while self._unsent:
            wire.close_all(self._unsent.pop()[1])
        self.on_close()

    def _write(self) -> None:
        while self._unsent:
            data, fds = self._unsent[0]
            try:
                written = self._connection.write(data, fds)
            except BlockingIOError:
                self._loop.add_writer(self._connection.socket, self._write)
                return
            except OSError:
                written = len(data)  # the peer has gone; its last messages are still to be read
            wire.close_all(fds)
            self._unsent.popleft()
            if written < len(data):
                self._unsent.appendleft((data[written:], []))
        self._loop.remove_writer(self._connection.socket)


class Switchboard:
    """The address that the job's processes dial. Each says who it is, and is put through."""

    def __init__(self) -> None:
        # An abstract socket needs no disk and leaves nothing behind.
        self._address = f"elasticd-{secrets.token_hex(8)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind("\0" + self._address)
        self._socket.listen(1024)
        self._socket.setblocking(False)
        self._expected: dict[str, Callable[[Channel], None]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._accept)

    def expect(self, on_connect: Callable[[Channel], None]) -> dict[str, str]:
        """Returns the variables with which one process, and its children, can dial in."""
        process = secrets.token_hex(8)
        self._expected[process] = on_connect
        return {wire.ADDRESS_VARIABLE: self._address, wire.PROCESS_VARIABLE: process}

    def forget(self, variables: dict[str, str]) -> None:
        self._expected.pop(variables[wire.PROCESS_VARIABLE], None)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except OSError:
            return
        if not is_ours(sock):
            sock.close()
            return
        channel = Channel(sock)
        patience = self._loop.call_later(_HELLO_S, channel.close)

        def greet(message: wire.Message, fds: list[int]) -> None:
            patience.cancel()
            wire.close_all(fds)
            if isinstance(message, wire.Hello) and message.process in self._expected:
                self._expected[message.process](channel)
            else:
                channel.close()

        channel.receiver = greet
