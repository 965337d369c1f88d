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

from elasticd.agent.cluster import network
from elasticd.agent.cluster.c10d import C10dStore
from elasticd.agent.cluster.codec import Query, Reply, Seal
from elasticd.agent.cluster.discovery import DiscoveryFile
from elasticd.agent.cluster.etcd import EtcdStore
from elasticd.agent.cluster.peers import Peers
from elasticd.agent.cluster.script_digest import ScriptDigest
from elasticd.agent.cluster.store import MemoryStore, Store
from elasticd.agent.cluster.stored_value import StoredValue
from elasticd.agent.cluster.watcher import Watcher
from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import Memory
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.messages import Beat, Canvass, Message, Vote
from elasticd.agent.core.node import Node
from elasticd.agent.core.record import Peer, Verdict
from elasticd.agent.offload import Tasks, unix_time
from elasticd.agent.spec import ClusterSpec

_DISK_S = 1.0
_MAX_ANSWERING = 16
_GATHER_S, _GATHER_AT_ONCE = 5.0, 256

Answer = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class Identity:
    me: Peer
    listener: socket.socket | None

    @property
    def host(self) -> str:
        return network.split(self.me.address)[0]


def identify(spec: ClusterSpec, last_port: int = 0) -> Identity:
    """Blocks on DNS. Keeping its port lets a restarted agent be found where it was."""
    instance = secrets.token_hex(6)
    if spec.is_alone:
        return Identity(Peer(spec.node_name, "localhost:0", instance), None)
    host = spec.local_addr or network.own_host(spec.endpoints)
    for name in {host, *(name for name, _ in spec.endpoints if spec.is_embedded)}:
        network.choose_interface(name, for_other_hosts=True)
    try:
        listener = network.listen(host, spec.peer_port or last_port)
    except OSError:
        listener = network.listen(host, spec.peer_port)
    address = network.join(host, listener.getsockname()[1])
    return Identity(Peer(spec.node_name, address, instance, spec.node_rank), listener)


def stores_for(spec: ClusterSpec) -> list[Store]:
    if spec.is_alone:
        return [MemoryStore()]
    if spec.settings.rdzv_backend == "etcd":
        return [EtcdStore(spec.endpoints, spec.job_id, spec.etcd, spec.settings.node_timeout)]
    stores: list[Store] = [C10dStore(endpoint, spec.job_id) for endpoint in spec.endpoints]
    return stores + ([DiscoveryFile(spec.discovery_file)] if spec.discovery_file else [])


async def _succeeds(write: Awaitable[None]) -> bool:
    try:
        await write
    except OSError:
        return False
    return True


class Client:
    def __init__(
        self,
        spec: ClusterSpec,
        identity: Identity,
        memory: Memory,
        act: Callable[[actions.LocalAction], None],
        remember: Callable[[Memory], Awaitable[None]] | None = None,
    ) -> None:
        self.me = identity.me
        policy = Policy(
            me=identity.me,
            settings=spec.settings,
            store_decides=not spec.is_embedded,
            last_call_s=spec.last_call_s,
            join_timeout_s=spec.join_timeout_s,
            stop_grace_s=spec.stop_grace_s,
            restart_grace_s=min(spec.stop_grace_s, spec.restart_grace_s),
            health=spec.health,
            is_idle=spec.is_idle,
            surveys=spec.surveys,
            last_step=spec.last_step,
            command=spec.command,
        )
        self.node = Node(policy, memory, unix_time())
        self.answers: dict[str, Answer] = {}  # to queries, by topic
        self._listener = identity.listener
        self._act = act
        self._remember = remember
        seal = Seal(spec.job_id, spec.secret)
        values = StoredValue(spec, memory.record)
        self.watchers = [
            Watcher(index, store, values, self.emit) for index, store in enumerate(stores_for(spec))
        ]
        self._script = spec.script and ScriptDigest(
            spec.script, spec.settings.beat_s, self.node.known.set_script_digest
        )
        self.peers = Peers(
            self.me.address,
            seal,
            spec.settings.node_timeout,
            self._receive,
            lambda address: self.emit(events.Refused(address)),
        )
        self._loop = asyncio.get_running_loop()
        self._events: deque[events.Event] = deque()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._held: deque[actions.Send] = deque(maxlen=1 << 16)  # while the disk is written
        self._writes: set[asyncio.Task[None]] = set()
        self._promise_written: asyncio.Future[bool] | None = None  # of the last binding write
        self._votes: deque[actions.Send] = deque(maxlen=1 << 16)  # wait for that, however long
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._tickets = itertools.count()
        self._answering = Tasks()
        self._disk = Tasks()
        self._finished: asyncio.Future[Verdict] = self._loop.create_future()
        self._closed = False
        self.ticked_at: float | None = None

    async def run(self) -> Verdict:
        try:
            if self._listener:
                await self.peers.serve(self._listener)
            self.emit(events.Tick())
            verdict = await self._finished
            await asyncio.gather(*self._writes)
            return verdict
        finally:
            self._closed = not self.node.finished
            if self._timer:
                self._timer[1].cancel()
            if self._script:
                self._script.close()
            await asyncio.gather(
                self.peers.close(), *(watcher.close() for watcher in self.watchers)
            )

    def emit(self, event: events.Event) -> None:
        if self._closed:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return  # an action caused it, and the loop below is still at work
        try:
            while self._events:
                for action in self.node.step(self._events[0], unix_time()):
                    self._do(action)
                self._events.popleft()
            self._plan()
            self.ticked_at = unix_time()
        except Exception as error:
            self.crash(error)

    def crash(self, error: BaseException) -> None:
        """A bug in the loop must end the agent, or the job would go on unwatched."""
        if not self._finished.done():
            self._finished.set_exception(error)

    async def query(
        self, address: str, topic: str, question: dict[str, Any], timeout_s: float = 1.0
    ) -> dict[str, Any] | None:
        if address == self.me.address:
            return await self._own_answer(topic, question)
        ticket = next(self._tickets)
        reply = self._replies[ticket] = self._loop.create_future()
        self.peers.send(address, Query(self.me, ticket, topic, question))
        try:
            await asyncio.wait([reply], timeout=timeout_s)
        finally:
            self._replies.pop(ticket, None)
        return reply.result() if reply.done() else None

    async def gather(self, topic: str, question: dict[str, Any]) -> dict[str, Any]:
        """Asks every node. The answer of one that is silent is None."""
        record, me = self.node.record, self.me
        peers = [member.peer for member in record.members if not member.lost] if record else [me]
        turns = asyncio.Semaphore(_GATHER_AT_ONCE)

        async def ask(address: str) -> dict[str, Any] | None:
            async with turns:
                return await self.query(address, topic, question, _GATHER_S)

        answers = await asyncio.gather(*(ask(peer.address) for peer in peers))
        return {peer.name: answer for peer, answer in zip(peers, answers, strict=True)}

    def _plan(self) -> None:
        if self.node.finished:
            if self.node.verdict and not self._finished.done():
                self._finished.set_result(self.node.verdict)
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

    def _do(self, action: actions.Action) -> None:
        match action:
            case actions.Send(_, Vote(binding=True, granted=True) | Canvass(binding=True)):
                self._votes.append(action)
                self._release_votes()
            case actions.Send():
                self._refresh_script_for(action.message)
                self._held.append(action)
                self._release()
            case actions.Remember(memory, binding) if self._remember:
                written = self._disk.spawn(_succeeds(self._remember(memory)))
                if binding:
                    self._promise_written = written
                    written.add_done_callback(lambda _: self._release_votes())
                    self._writes.add(asyncio.create_task(self._await_disk(written)))
            case actions.Remember():
                pass
            case actions.Watch(on):
                for watcher in self.watchers:
                    watcher.watch(on)
            case actions.Swap(store):
                self.watchers[store].swap(action)
            case actions.Attend():
                self.watchers[0].attend(self.me.instance)
            case _:
                self._act(action)

    def _release_votes(self) -> None:
        """Sends votes once their promise is on disk, and drops them if the write has failed.

        A node that forgot its vote in a crash could vote again, and so elect a second leader.
        """
        written = self._promise_written
        if written and not written.done():
            return
        is_on_disk = written is None or (not written.cancelled() and written.result())
        while self._votes:
            send = self._votes.popleft()
            if is_on_disk:
                self.peers.send(send.address, send.message)

    async def _await_disk(self, written: asyncio.Future[bool]) -> None:
        # Other messages wait only briefly. A node that fell silent because of a slow or full disk
        # would be dropped from a healthy job.
        await asyncio.wait([written], timeout=min(_DISK_S, self.node.policy.settings.beat_s))
        self._writes.discard(asyncio.current_task())
        self._release()

    def _release(self) -> None:
        while self._held and not self._writes:
            send = self._held.popleft()
            self.peers.send(send.address, send.message)

    async def _own_answer(self, topic: str, question: dict[str, Any]) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError, OSError):
            return await self.answers[topic](question)
        return None

    async def _answer(self, query: Query) -> None:
        if (content := await self._own_answer(query.topic, query.question)) is not None:
            self.peers.send(query.sender.address, Reply(self.me, query.ticket, content))

    def _receive(self, message: Message) -> None:
        if isinstance(message, Query):
            if message.topic in self.answers and len(self._answering) < _MAX_ANSWERING:
                self._answering.spawn(self._answer(message))
        elif isinstance(message, Reply):
            if reply := self._replies.pop(message.ticket, None):
                reply.set_result(message.content)
        else:
            self._refresh_script_for(message)
            self.emit(events.Received(message))

    def _refresh_script_for(self, message: Message) -> None:
        """The script's digest matters only while some node asks to join."""
        if self._script and isinstance(message, Beat) and message.command:
            self._script.refresh()
