"""A Checkpointer's session with its agent: buffers for new snapshots, and access to old ones."""

import os
import threading
from collections import deque

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.runtime.ipc.framing import IpcMessage
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client.connection import AgentConnection
from elasticd.trainer.client.step_barrier import StepBarrier, request_session

_REPLY_TIMEOUT_S = 3600.0


def open_session(
    request: snapshot_messages.OpenSession, stager: Stager
) -> tuple[AgentConnection | None, "SnapshotClient | None"]:
    """Returns the connection and the client. `request_session` says when either is None."""
    agent, reply = request_session(request)
    if agent is None or reply is None:
        return agent, None
    return agent, SnapshotClient(agent, reply, stager)


class SnapshotClient:
    def __init__(
        self, agent: AgentConnection, opened: snapshot_messages.SessionOpened, stager: Stager
    ) -> None:
        self.node = opened.node
        self.history = opened  # what the job remembers about the directory
        self.send = agent.send
        self.buffer_size = 0
        self._connection = agent.connection
        self._stager = stager
        # Reentrant, because a script's signal handler may save while the main thread holds it.
        self._buffers_lock = threading.RLock()
        self._buffers: dict[int, MappedBuffer] = {}  # by id
        self._free_ids: list[int] = []
        self._replies: deque[tuple[IpcMessage, list[int]]] = deque(maxlen=8)
        # The barrier's thread calls `_handle_message` at once, so it must be started last.
        self.barrier = StepBarrier(agent, self._handle_message)

    @property
    def plan(self) -> snapshot_messages.RankPlan:
        return self.barrier.plan

    def reopen(self, request: snapshot_messages.OpenSession) -> None:
        """Starts a new session, after the agent has received all snapshots of this one."""
        self._stager.wait()
        self._release_buffers(next_size=0)
        opened, _ = self._request(request, [])
        assert isinstance(opened, snapshot_messages.SessionOpened)
        self.history = opened

    def list_snapshots(self) -> list[snapshot_messages.ListedSnapshot]:
        """Returns the complete snapshots of this directory on all nodes, newest first."""
        reply, _ = self._request(snapshot_messages.ListSnapshots(), [])
        assert isinstance(reply, snapshot_messages.SnapshotList)
        if reply.error:
            raise ConnectionError(reply.error)
        return reply.snapshots

    def fetch_shard(self, request: snapshot_messages.FetchShard, into: int | None) -> int | None:
        """Returns the descriptor of a local shard, or copies ranges of a remote one to `into`."""
        reply, fds = self._request(request, [] if into is None else [into])
        assert isinstance(reply, snapshot_messages.ShardFetched)
        if reply.error:
            raise OSError(reply.error)
        return fds[0] if fds else None

    def request_buffers(self, size: int) -> None:
        """Gives up the current buffers, and asks the agent for new ones of `size` bytes."""
        self._release_buffers(next_size=size)
        self.send(snapshot_messages.RequestBuffers(size))

    @property
    def has_free_buffer(self) -> bool:
        return bool(self._free_ids)

    def take_buffer(self) -> tuple[int, MappedBuffer]:
        """Returns a free buffer and its id."""
        with self._buffers_lock:
            buffer_id = self._free_ids.pop()
            return buffer_id, self._buffers[buffer_id]

    def close(self) -> None:
        self.barrier.close()
        self._buffers.clear()

    def _release_buffers(self, next_size: int) -> None:
        with self._buffers_lock:
            released = self._buffers
            self._buffers = {}
            self._free_ids = []
            self.buffer_size = next_size
        self._stager.wait()
        for buffer in released.values():
            self._stager.unpin(buffer)

    def _request(self, request: IpcMessage, fds: list[int]) -> tuple[IpcMessage, list[int]]:
        self._connection.send(request, fds)
        self.barrier.wait_for(lambda: self._replies, _REPLY_TIMEOUT_S)
        if not self._replies:
            raise ConnectionError("the elasticd agent did not reply to a request about snapshots")
        return self._replies.popleft()

    def _handle_message(self, message: IpcMessage, fds: list[int]) -> None:
        """Runs in the barrier's thread, which then wakes the callers of `barrier.wait_for`."""
        if isinstance(message, snapshot_messages.GrantBuffer):
            self._accept_buffer(message, fds[0])
        else:
            self._replies.append((message, fds))

    def _accept_buffer(self, grant: snapshot_messages.GrantBuffer, fd: int) -> None:
        buffer = self._buffers.get(grant.buffer_id)
        if buffer is None and grant.size == self.buffer_size:
            buffer = MappedBuffer(fd)
            self._stager.pin(buffer)
        os.close(fd)
        with self._buffers_lock:
            if buffer and grant.size == self.buffer_size:
                self._buffers[grant.buffer_id] = buffer
                self._free_ids.append(grant.buffer_id)
