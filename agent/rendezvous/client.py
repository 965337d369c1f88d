"""Runs the core on real time, sockets and stores. What concerns workers is left to its owner."""

import asyncio
import contextlib
import itertools
import secrets
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from elasticd.agent import net
from elasticd.agent.aio import TaskSet, unix_time
from elasticd.agent.core import actions, events
from elasticd.agent.core.messages import Heartbeat, PeerMessage, VoteRequest, VoteResponse
from elasticd.agent.core.model.cluster_state import Peer, PersistentState
from elasticd.agent.core.model.job import JobResult
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.node import Node
from elasticd.agent.rendezvous.backend import MemoryBackend, RendezvousBackend
from elasticd.agent.rendezvous.c10d_backend import C10dBackend
from elasticd.agent.rendezvous.etcd_backend import EtcdBackend
from elasticd.agent.rendezvous.file_backend import FileBackend
from elasticd.agent.rendezvous.script_digest import ScriptDigestRefresher
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.rendezvous.watcher import BackendWatcher
from elasticd.agent.spec import RendezvousSpec
from elasticd.agent.transport.codec import MessageSigner
from elasticd.agent.transport.peers import PeerTransport
from elasticd.agent.transport.rpc import PeerQuery, PeerReply

_MAX_DISK_WAIT_S = 1.0
_MAX_CONCURRENT_QUERIES = 16
_QUERY_ALL_TIMEOUT_S, _QUERY_ALL_CONCURRENCY = 5.0, 256

QueryCallback = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class NodeIdentity:
    me: Peer
    listener: socket.socket | None

    @property
    def host(self) -> str:
        return net.split_address(self.me.address)[0]


def create_identity(spec: RendezvousSpec, last_port: int = 0) -> NodeIdentity:
    """Blocks on DNS. Keeping its port lets a restarted agent be found where it was."""
    instance = secrets.token_hex(6)
    if spec.is_standalone:
        return NodeIdentity(Peer(spec.node_name, "localhost:0", instance), None)
    host = spec.local_addr or net.find_own_host(spec.endpoints)
    for name in {host, *(name for name, _ in spec.endpoints if spec.has_embedded_backend)}:
        net.choose_interface(name, for_other_hosts=True)
    try:
        listener = net.listen(host, spec.peer_port or last_port)
    except OSError:
        listener = net.listen(host, spec.peer_port)
    address = net.join_address(host, listener.getsockname()[1])
    return NodeIdentity(Peer(spec.node_name, address, instance, spec.node_rank), listener)


def create_backends(spec: RendezvousSpec) -> list[RendezvousBackend]:
    if spec.is_standalone:
        return [MemoryBackend()]
    if spec.settings.rdzv_backend == "etcd":
        return [EtcdBackend(spec.endpoints, spec.job_id, spec.etcd, spec.settings.node_timeout)]
    stores: list[RendezvousBackend] = [
        C10dBackend(endpoint, spec.job_id) for endpoint in spec.endpoints
    ]
    return stores + ([FileBackend(spec.discovery_file)] if spec.discovery_file else [])


async def _succeeds(write: Awaitable[None]) -> bool:
    try:
        await write
    except OSError:
        return False
    return True


class RendezvousClient:
    def __init__(
        self,
        spec: RendezvousSpec,
        identity: NodeIdentity,
        memory: PersistentState,
        act: Callable[[actions.LocalAction], None],
        remember: Callable[[PersistentState], Awaitable[None]] | None = None,
    ) -> None:
        self.me = identity.me
        policy = AgentPolicy(
            me=identity.me,
            settings=spec.settings,
            commits_via_backend=not spec.has_embedded_backend,
            last_call_s=spec.last_call_s,
            join_timeout_s=spec.join_timeout_s,
            stop_grace_s=spec.stop_grace_s,
            restart_grace_s=min(spec.stop_grace_s, spec.restart_grace_s),
            health=spec.health,
            is_idle=spec.is_idle,
            scans_checkpoints=spec.scans_checkpoints,
            last_step=spec.last_step,
            launch_command=spec.launch_command,
        )
        self.node = Node(policy, memory, unix_time())
        self.query_handlers: dict[str, QueryCallback] = {}  # to queries, by topic
        self._listener = identity.listener
        self._execute_local = act
        self._persist = remember
        seal = MessageSigner(spec.job_id, spec.secret)
        values = BackendValueCodec(spec, memory.cluster_state)
        self.watchers = [
            BackendWatcher(index, store, values, self.emit)
            for index, store in enumerate(create_backends(spec))
        ]
        self._script_digest = spec.script_path and ScriptDigestRefresher(
            spec.script_path, spec.settings.heartbeat_s, self.node.consensus_state.set_script_digest
        )
        self.transport = PeerTransport(
            self.me.address,
            seal,
            spec.settings.node_timeout,
            self._receive,
            lambda address: self.emit(events.ConnectionRefused(address)),
        )
        self._loop = asyncio.get_running_loop()
        self._events: deque[events.Event] = deque()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._held_sends: deque[actions.SendMessage] = deque(
            maxlen=1 << 16
        )  # while the disk is written
        self._disk_waits: set[asyncio.Task[None]] = set()
        self._term_persisted: asyncio.Future[bool] | None = None  # of the last binding write
        self._held_votes: deque[actions.SendMessage] = deque(
            maxlen=1 << 16
        )  # wait for that, however long
        self._pending_replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._request_ids = itertools.count()
        self._query_tasks = TaskSet()
        self._persist_tasks = TaskSet()
        self._finished: asyncio.Future[JobResult] = self._loop.create_future()
        self._is_closed = False
        self.ticked_at: float | None = None

    async def run(self) -> JobResult:
        try:
            if self._listener:
                await self.transport.serve(self._listener)
            self.emit(events.Tick())
            verdict = await self._finished
            await asyncio.gather(*self._disk_waits)
            return verdict
        finally:
            self._is_closed = not self.node.is_finished
            if self._timer:
                self._timer[1].cancel()
            if self._script_digest:
                self._script_digest.close()
            await asyncio.gather(
                self.transport.close(), *(watcher.close() for watcher in self.watchers)
            )

    def emit(self, event: events.Event) -> None:
        if self._is_closed:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return  # an action caused it, and the loop below is still at work
        try:
            while self._events:
                for action in self.node.step(self._events[0], unix_time()):
                    self._execute(action)
                self._events.popleft()
            self._schedule_tick()
            self.ticked_at = unix_time()
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """A bug in the loop must end the agent, or the job would go on unwatched."""
        if not self._finished.done():
            self._finished.set_exception(error)

    async def query(
        self, address: str, topic: str, question: dict[str, Any], timeout_s: float = 1.0
    ) -> dict[str, Any] | None:
        if address == self.me.address:
            return await self._run_query_handler(topic, question)
        ticket = next(self._request_ids)
        reply = self._pending_replies[ticket] = self._loop.create_future()
        self.transport.send(address, PeerQuery(self.me, ticket, topic, question))
        try:
            await asyncio.wait([reply], timeout=timeout_s)
        finally:
            self._pending_replies.pop(ticket, None)
        return reply.result() if reply.done() else None

    async def query_all_nodes(self, topic: str, question: dict[str, Any]) -> dict[str, Any]:
        """Asks every node. The answer of one that is silent is None."""
        record, me = self.node.cluster_state, self.me
        peers = (
            [member.peer for member in record.members if not member.lost_reason] if record else [me]
        )
        turns = asyncio.Semaphore(_QUERY_ALL_CONCURRENCY)

        async def ask(address: str) -> dict[str, Any] | None:
            async with turns:
                return await self.query(address, topic, question, _QUERY_ALL_TIMEOUT_S)

        answers = await asyncio.gather(*(ask(peer.address) for peer in peers))
        return {peer.name: answer for peer, answer in zip(peers, answers, strict=True)}

    def _schedule_tick(self) -> None:
        if self.node.is_finished:
            if self.node.result and not self._finished.done():
                self._finished.set_result(self.node.result)
            return
        due = self.node.deadline
        if self._timer is None or due < self._timer[0]:
            if self._timer:
                self._timer[1].cancel()
            # Even a tick that is due waits for the sockets' turn, so a burst is decided on once.
            self._timer = (due, self._loop.call_later(max(0, due - unix_time()), self._tick))

    def _tick(self) -> None:
        self._timer = None
        self.emit(events.Tick())

    def _execute(self, action: actions.Action) -> None:
        match action:
            case actions.SendMessage(
                _, VoteResponse(is_binding=True, granted=True) | VoteRequest(is_binding=True)
            ):
                self._held_votes.append(action)
                self._release_votes()
            case actions.SendMessage():
                self._refresh_script_for(action.message)
                self._held_sends.append(action)
                self._release_sends()
            case actions.PersistState(memory, binding) if self._persist:
                written = self._persist_tasks.spawn(_succeeds(self._persist(memory)))
                if binding:
                    self._term_persisted = written
                    written.add_done_callback(lambda _: self._release_votes())
                    self._disk_waits.add(asyncio.create_task(self._await_disk(written)))
            case actions.PersistState():
                pass
            case actions.WatchBackend(on):
                for watcher in self.watchers:
                    watcher.set_watching(on)
            case actions.CompareAndSet(store):
                self.watchers[store].compare_and_set(action)
            case actions.RenewLeaderLease():
                self.watchers[0].renew_lease(self.me.instance)
            case _:
                self._execute_local(action)

    def _release_votes(self) -> None:
        """Sends votes once their promise is on disk, and drops them if the write has failed.

        A node that forgot its vote in a crash could vote again, and so elect a second leader.
        """
        written = self._term_persisted
        if written and not written.done():
            return
        is_on_disk = written is None or (not written.cancelled() and written.result())
        while self._held_votes:
            send = self._held_votes.popleft()
            if is_on_disk:
                self.transport.send(send.address, send.message)

    async def _await_disk(self, written: asyncio.Future[bool]) -> None:
        # Other messages wait only briefly. A node that fell silent because of a slow or full disk
        # would be dropped from a healthy job.
        await asyncio.wait(
            [written], timeout=min(_MAX_DISK_WAIT_S, self.node.policy.settings.heartbeat_s)
        )
        self._disk_waits.discard(asyncio.current_task())
        self._release_sends()

    def _release_sends(self) -> None:
        while self._held_sends and not self._disk_waits:
            send = self._held_sends.popleft()
            self.transport.send(send.address, send.message)

    async def _run_query_handler(
        self, topic: str, question: dict[str, Any]
    ) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError, OSError):
            return await self.query_handlers[topic](question)
        return None

    async def _handle_query(self, query: PeerQuery) -> None:
        if (content := await self._run_query_handler(query.topic, query.question)) is not None:
            self.transport.send(query.sender.address, PeerReply(self.me, query.request_id, content))

    def _receive(self, message: PeerMessage) -> None:
        if isinstance(message, PeerQuery):
            if (
                message.topic in self.query_handlers
                and len(self._query_tasks) < _MAX_CONCURRENT_QUERIES
            ):
                self._query_tasks.spawn(self._handle_query(message))
        elif isinstance(message, PeerReply):
            if reply := self._pending_replies.pop(message.request_id, None):
                reply.set_result(message.content)
        else:
            self._refresh_script_for(message)
            self.emit(events.MessageReceived(message))

    def _refresh_script_for(self, message: PeerMessage) -> None:
        """The script's digest matters only while some node asks to join."""
        if self._script_digest and isinstance(message, Heartbeat) and message.launch_command:
            self._script_digest.refresh()
