"""Carries messages between agents over TCP.

Delivery is best effort. Any message may be dropped, because the core repeats whatever matters.
`TransportStats` counts those that are.
"""

import asyncio
import contextlib
import errno
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from elasticd.agent import net
from elasticd.agent.aio import TaskSet
from elasticd.agent.core.messages import PeerMessage
from elasticd.agent.transport import codec
from elasticd.agent.transport.connection import CONNECTION_ERRORS, PeerConnection
from elasticd.agent.transport.link import LinkContext, PeerLink
from elasticd.agent.transport.stats import DropReason, FrameError, TransportStats

BulkHandler = Callable[[PeerConnection], Awaitable[None]]

_MAX_QUEUED_MESSAGES = 256
_MAX_PENDING_HANDSHAKES = 4096
_ACCEPT_RETRY_S = 0.1
_CONNECT_ATTEMPTS = 3
_MAX_CONNECT_TIMEOUT_S = 2.0
# A caller that wants a connection for bulk data sends this instead of its address.
_BULK = "bulk"


class PeerTransport:
    """Keeps a connection to each peer, and opens it when the first message is sent.

    `on_refused` is called with the address of a peer that refuses a connection.
    """

    def __init__(
        self,
        address: str,
        signer: codec.MessageSigner,
        timeout_s: float,
        on_message: Callable[[PeerMessage], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self.address = address
        self._signer = signer
        self._timeout_s = timeout_s
        self._on_refused = on_refused
        self.stats = TransportStats()
        self._link_context = LinkContext(self.stats, on_message)
        self._links: dict[str, PeerLink] = {}
        # The messages that wait for a connection to open, by address.
        self._connecting: dict[str, deque[PeerMessage]] = {}
        self._pending_handshakes = 0
        self._tasks = TaskSet()
        self._listener: socket.socket | None = None
        self._is_closed = False
        self.sent_count = 0

    def serve(self, listener: socket.socket, on_bulk: BulkHandler | None = None) -> None:
        """Starts to accept connections. `on_bulk` gets those made by `open_bulk_connection`."""
        listener.setblocking(False)
        self._listener = listener
        self._spawn(self._accept_loop(listener, on_bulk))

    def send(self, address: str, message: PeerMessage) -> None:
        self.sent_count += 1
        link = self._links.get(address)
        if link and link.is_open:
            link.send(message)
            return
        queue = self._start_connecting(address)
        if len(queue) == queue.maxlen:
            self.stats.count_drop("sent", DropReason.UNREACHABLE, address)
        queue.append(message)

    async def open_bulk_connection(self, address: str) -> PeerConnection:
        """Opens a separate connection, so that heartbeats do not queue behind a snapshot."""
        reader, writer = await net.connect(*net.split_address(address), self._timeout_s)
        connection, _ = await self._handshake(reader, writer, _BULK)
        return connection

    async def close(self) -> None:
        self._is_closed = True
        if self._listener:  # first, so that a peer whose link closes is refused
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        await self._tasks.cancel()

    def _start_connecting(self, address: str) -> deque[PeerMessage]:
        """Returns the queue of messages to send once the connection is open."""
        if address not in self._connecting:
            self._connecting[address] = deque(maxlen=_MAX_QUEUED_MESSAGES)
            self._spawn(self._connect(address))
        return self._connecting[address]

    async def _connect(self, address: str) -> None:
        connection = None
        timeout_s = min(_MAX_CONNECT_TIMEOUT_S, self._timeout_s)
        for _ in range(_CONNECT_ATTEMPTS):
            try:
                reader, writer = await net.connect(*net.split_address(address), timeout_s)
                connection, _ = await self._handshake(reader, writer, self.address)
            except (ConnectionResetError, BrokenPipeError, EOFError):
                continue  # an agent that is exiting may accept a connection and then close it
            except ConnectionRefusedError:
                self._on_refused(address)
            except CONNECTION_ERRORS:
                pass
            break
        queued = self._connecting.pop(address)
        if connection:
            await self._run_link(connection, address, queued)
        elif queued:
            self.stats.count_drop("sent", DropReason.UNREACHABLE, address, len(queued))

    async def _accept_loop(self, listener: socket.socket, on_bulk: BulkHandler | None) -> None:
        """asyncio's own server logs thousands of tracebacks a second if descriptors run out."""
        while True:
            try:
                sock, (host, *_) = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self.stats.count_drop("received", DropReason.NO_DESCRIPTOR, "an unknown host")
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            if self._pending_handshakes < _MAX_PENDING_HANDSHAKES:
                self._pending_handshakes += 1
                self._spawn(self._accept(sock, on_bulk))
            else:
                self.stats.count_drop("received", DropReason.OVERLOADED, host)
                sock.close()

    async def _accept(self, sock: socket.socket, on_bulk: BulkHandler | None) -> None:
        try:
            reader, writer = await asyncio.open_connection(sock=sock)
            connection, address = await self._handshake(reader, writer, self.address)
        except CONNECTION_ERRORS:
            return
        finally:
            self._pending_handshakes -= 1
        if address != _BULK:
            await self._run_link(connection, address)
            return
        with contextlib.closing(writer), contextlib.suppress(*CONNECTION_ERRORS):
            if on_bulk:
                await on_bulk(connection)

    async def _handshake(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, own_address: str
    ) -> tuple[PeerConnection, str]:
        """Returns the authenticated connection, and the address that the other side gave."""
        try:
            # Without TCP_USER_TIMEOUT, TCP retries on a partitioned connection at growing
            # intervals, and is slow to notice that the network is back.
            timeout_ms = min(int(self._timeout_s * 1000), 2**31 - 1)
            sock = writer.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection = PeerConnection(reader, writer, self._signer)
            address = await asyncio.wait_for(connection.handshake(own_address), self._timeout_s)
            return connection, address
        except BaseException as error:
            if isinstance(error, FrameError):
                self.stats.count_drop("received", error.reason, _remote_host(writer))
            writer.close()
            raise

    async def _run_link(
        self, connection: PeerConnection, address: str, queued: Iterable[PeerMessage] = ()
    ) -> None:
        """Uses the connection for messages until it closes."""
        link = self._links[address] = PeerLink(connection, address, self._link_context)
        try:
            for message in queued:
                link.send(message)
            was_closed_by_peer = await link.run()
        finally:
            link.close()
            was_in_use = self._links.get(address) is link
            if was_in_use:
                del self._links[address]
        if was_in_use and was_closed_by_peer:
            # Reconnect at once: a refusal shows that the peer has exited.
            with contextlib.suppress(ValueError):
                net.split_address(address)  # the peer chose this address, so validate it
                self._start_connecting(address)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._is_closed:
            work.close()
        else:
            self._tasks.spawn(work)


def _remote_host(writer: asyncio.StreamWriter) -> str:
    return str((writer.get_extra_info("peername") or ["an unknown host"])[0])
