"""The agent's end of its connections to the processes that it starts. Nothing here blocks."""

import asyncio
import logging
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence

from elasticd.agent.runtime import permissions
from elasticd.agent.runtime.ipc import framing, worker_messages
from elasticd.agent.runtime.ipc.connection import IpcConnection

log = logging.getLogger(__name__)

MessageHandler = Callable[[framing.IpcMessage, list[int]], None]

_MAX_UNSENT = 256
_MAX_MESSAGES_PER_READ = 512
_HELLO_TIMEOUT_S = 60.0


def is_same_user(sock: socket.socket) -> bool:
    """Returns whether the peer runs as this user. An abstract socket has no file permissions."""
    _, uid, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


class IpcChannel:
    """One connection, driven by the event loop. `on_message` owns the descriptors it receives."""

    def __init__(self, sock: socket.socket, on_message: MessageHandler | None = None) -> None:
        self.on_message: MessageHandler = on_message or (lambda _, fds: framing.close_fds(fds))
        self.on_close: Callable[[], None] = lambda: None
        self.is_closed = False
        self._connection = IpcConnection(sock)
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock, self.read_messages)

    @property
    def peer_pid(self) -> int:
        return permissions.peer_pid(self._connection.socket)

    def send(self, message: framing.IpcMessage, fds: Sequence[int] = ()) -> None:
        """Queues a message and copies of its descriptors. Disconnects a peer that never reads."""
        if len(self._unsent) >= _MAX_UNSENT:
            self.close()
        if not self.is_closed:
            self._unsent.append((framing.encode(message, len(fds)), [os.dup(fd) for fd in fds]))
            self._write()

    def read_messages(self) -> None:
        """Passes the messages that have arrived to `on_message`."""
        for _ in range(_MAX_MESSAGES_PER_READ):
            try:
                packet = None if self.is_closed else self._connection.poll()
            except OSError as error:
                if isinstance(error, framing.IpcProtocolError):
                    log.warning("closed the connection to one of the job's processes: %s", error)
                self.close()
                return
            if packet is None:
                return
            self.on_message(*packet)
        self._loop.call_soon(self.read_messages)  # more may be buffered; let other work run first

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._loop.remove_reader(self._connection.socket)
        self._loop.remove_writer(self._connection.socket)
        self._connection.close()
        while self._unsent:
            framing.close_fds(self._unsent.pop()[1])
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
                # The peer has exited. Drop the message, but stay open to read its last ones.
                written = len(data)
            framing.close_fds(fds)
            self._unsent.popleft()
            if written < len(data):
                self._unsent.appendleft((data[written:], []))
        self._loop.remove_writer(self._connection.socket)


class IpcServer:
    """Accepts connections from the job's processes, and routes each by the token in its `Hello`."""

    def __init__(self) -> None:
        # An abstract socket needs no file, so nothing is left to clean up.
        self._address = f"elasticd-{secrets.token_hex(8)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind("\0" + self._address)
        self._socket.listen(1024)
        self._socket.setblocking(False)
        self._on_connect_by_token: dict[str, Callable[[IpcChannel], None]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._accept)

    def register(self, on_connect: Callable[[IpcChannel], None]) -> dict[str, str]:
        """Returns the environment variables with which one process and its children can connect."""
        token = secrets.token_hex(8)
        self._on_connect_by_token[token] = on_connect
        return {
            framing.AGENT_ADDRESS_VARIABLE: self._address,
            framing.PROCESS_TOKEN_VARIABLE: token,
        }

    def unregister(self, variables: dict[str, str]) -> None:
        self._on_connect_by_token.pop(variables[framing.PROCESS_TOKEN_VARIABLE], None)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except OSError:
            return
        if not is_same_user(sock):
            sock.close()
            return
        channel = IpcChannel(sock)
        hello_timer = self._loop.call_later(_HELLO_TIMEOUT_S, channel.close)

        def handle_hello(message: framing.IpcMessage, fds: list[int]) -> None:
            hello_timer.cancel()
            framing.close_fds(fds)
            if (
                isinstance(message, worker_messages.Hello)
                and message.process in self._on_connect_by_token
            ):
                self._on_connect_by_token[message.process](channel)
            else:
                channel.close()

        channel.on_message = handle_hello
