"""Runs the core's `Node` with a real clock, peer connections and rendezvous backends.

The client executes the actions that concern other nodes and the backends. It passes the actions
that concern workers to its owner: `ElasticAgent`, or the rendezvous handler for torchrun.
"""

import asyncio
import logging
import secrets
import socket
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from elasticd.agent import net
from elasticd.agent.aio import run_in_thread, unix_time
from elasticd.agent.core import actions, events
from elasticd.agent.core.messages import Heartbeat, PeerMessage
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterState, Peer, PersistentState
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.job import JobResult
from elasticd.agent.core.model.policy import AgentPolicy, RunPolicy
from elasticd.agent.core.model.snapshots import SnapshotPlan
from elasticd.agent.core.node import Node
from elasticd.agent.rendezvous.backends.base import BackendError, RendezvousBackend
from elasticd.agent.rendezvous.backends.factory import create_backends
from elasticd.agent.rendezvous.descriptions import DescriptionService
from elasticd.agent.rendezvous.outbox import Outbox, PersistCallback
from elasticd.agent.rendezvous.own_address import choose_host, serves_loopback_endpoint_to_network
from elasticd.agent.rendezvous.reachability import StoreHostProbe
from elasticd.agent.rendezvous.script_digest import ScriptDigestRefresher
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.rendezvous.watcher import BackendWatcher
from elasticd.agent.spec import RendezvousSpec
from elasticd.agent.transport.codec import MessageSigner
from elasticd.agent.transport.peers import BulkHandler, PeerTransport
from elasticd.agent.transport.rpc import PeerQuery, PeerReply, PeerRpc, QueryCallback
from elasticd.agent.transport.stats import DropReason

log = logging.getLogger(__name__)

_DNS_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class NodeIdentity:
    me: Peer
    listener: socket.socket | None  # for other agents; None in a job of one node
    is_provisional: bool = False  # the host is chosen again when the backend first answers

    @property
    def host(self) -> str:
        return net.split_address(self.me.address)[0]


@dataclass(frozen=True)
class PeerServices:
    """What this agent offers to other agents, apart from the core's own protocol."""

    query_handlers: Mapping[str, QueryCallback] = field(default_factory=dict)  # by topic
    on_bulk_connection: BulkHandler | None = None
    # Returns this node's section of the status.
    describe_node: Callable[[], Mapping[str, Any]] = dict
    # Receives the host that replaces a provisional one, before the node joins.
    on_host_chosen: Callable[[str], None] = lambda host: None


def create_identity(
    spec: RendezvousSpec, last_port: int = 0, last_state: ClusterState | None = None
) -> NodeIdentity:
    """Chooses this agent's address and opens its port. Blocks on DNS.

    `last_port` is reused if it is free, so that peers find a restarted agent at its old address.
    `last_state` lets a restarted agent rejoin its peers although no c10d endpoint resolves.
    """
    if spec.is_standalone:
        return NodeIdentity(_make_peer(spec, "localhost:0"), None)
    if spec.has_embedded_backend and last_state and not last_state.job.result:
        leader_host, _ = net.split_address(last_state.leader.address)
        host, is_provisional = choose_host(spec, [leader_host]).host, False
    else:
        host, is_provisional = choose_host(spec)
    listening_hosts = {host}
    if spec.has_embedded_backend:
        listening_hosts.update(endpoint_host for endpoint_host, _ in spec.endpoints)
    for name in listening_hosts:
        net.choose_interface(name, for_other_hosts=True)
    listener = _listen(spec, host, last_port)
    address = net.join_address(host, listener.getsockname()[1])
    if serves_loopback_endpoint_to_network(spec) and not spec.local_addr:
        _log_leaving_loopback("the job needs more nodes", address)
    return NodeIdentity(_make_peer(spec, address), listener, is_provisional)


def _log_leaving_loopback(reason: str, address: str) -> None:
    fix = "If all nodes are on this host, give --local-addr localhost"
    log.info("%s, so this node listens at %s. %s", reason, address, fix)


def _listen(spec: RendezvousSpec, host: str, last_port: int) -> socket.socket:
    try:
        return net.listen(host, spec.peer_port or last_port)
    except OSError:
        return net.listen(host, spec.peer_port)


class RendezvousClient:
    def __init__(
        self,
        spec: RendezvousSpec,
        identity: NodeIdentity,
        persistent_state: PersistentState,
        execute_local: Callable[[actions.LocalAction], None],
        persist: PersistCallback | None = None,
        goodput: GoodputStats | None = None,
    ) -> None:
        settings = spec.settings
        self.me = identity.me
        self.node = Node(_make_policy(spec, self.me), persistent_state, unix_time(), goodput)
        self.transport = PeerTransport(
            self.me.address,
            MessageSigner(spec.job_id, spec.secret),
            settings.node_timeout,
            on_message=self._receive,
            on_refused=lambda address: self.emit(events.ConnectionRefused(address)),
        )
        self.rpc = PeerRpc(self.me, self.transport.send, self._list_nodes, self.transport.stats)
        self.descriptions = DescriptionService(
            self.node, self.rpc, lambda: self._services.describe_node()
        )
        codec = BackendValueCodec(spec, persistent_state.cluster_state)
        self.watchers = [
            BackendWatcher(index, backend, codec, self.emit, self._on_backend_answered)
            for index, backend in enumerate(create_backends(spec))
        ]
        self.ticked_at: float | None = None  # when the core last handled an event
        self._spec = spec
        self._listener = identity.listener
        # While this is set, the agent neither sends messages nor accepts connections.
        self._is_address_provisional = identity.is_provisional
        self._address_lock = asyncio.Lock()
        self._store_host_probe = StoreHostProbe(lambda: self.cluster_state, settings.node_timeout)
        self._execute_local = execute_local
        self._services = PeerServices()
        self._outbox = Outbox(self._send, persist, settings.heartbeat_s, self.transport.stats)
        self._digest_refresher = spec.script_path and ScriptDigestRefresher(
            spec.script_path,
            settings.heartbeat_s,
            lambda digest: self.emit(events.ScriptDigestRefreshed(digest)),
        )
        self._loop = asyncio.get_running_loop()
        self._events: deque[events.Event] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_at = 0.0
        self._result: asyncio.Future[JobResult] = self._loop.create_future()
        self._is_aborted = False

    @property
    def cluster_state(self) -> ClusterState | None:
        """The newest committed state, or None until this node has joined a run."""
        return self.node.cluster_state

    @property
    def snapshot_plan(self) -> SnapshotPlan:
        return self.node.consensus_state.snapshot_plan

    async def run(self, services: PeerServices | None = None) -> JobResult:
        """Runs this node in the job until the core finishes, and returns the node's result."""
        self._services = services or PeerServices()
        self.rpc.serve({**self._services.query_handlers, **self.descriptions.query_handlers})
        try:
            if not self._is_address_provisional:
                self._accept_peers()
            self.emit(events.Tick())
            result = await self._result
            await self._outbox.flush()
            return result
        finally:
            self._is_aborted = not self.node.is_finished
            if self._timer:
                self._timer.cancel()
            if self._digest_refresher:
                self._digest_refresher.close()
            await asyncio.gather(
                self.transport.close(),
                self._store_host_probe.close(),
                *(watcher.close() for watcher in self.watchers),
            )
            if self._listener and self._is_address_provisional:
                self._listener.close()

    def emit(self, event: events.Event) -> None:
        """Passes an event to the core, and executes the actions that it returns."""
        if self._is_aborted:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return  # an action emitted this event, and the outer call will handle it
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
        """Makes `run` raise. A bug must end the agent, or the workers would run unsupervised."""
        if not self._result.done():
            self._result.set_exception(error)

    def _accept_peers(self) -> None:
        if self._listener:
            self.transport.serve(self._listener, self._services.on_bulk_connection)

    async def _on_backend_answered(self, backend: RendezvousBackend) -> None:
        async with self._address_lock:
            if not self._is_address_provisional:
                return
            hosts = await backend.list_server_hosts()
            try:
                host = await run_in_thread(lambda: self._choose_host(hosts), _DNS_TIMEOUT_S, "DNS")
                self._move_to(host)
            except OSError as error:
                raise BackendError(f"cannot choose this node's address: {error}") from None
            self._accept_peers()

    def _choose_host(self, other_hosts: list[str]) -> str:
        host = choose_host(self._spec, other_hosts).host
        net.choose_interface(host, for_other_hosts=True)
        return host

    def _move_to(self, host: str) -> None:
        """Replaces the provisional address with the final one."""
        old_host, port = net.split_address(self.me.address)
        assert self._listener is not None
        self._listener.close()
        self._listener = _listen(self._spec, host, port)
        address = net.join_address(host, self._listener.getsockname()[1])
        self.me = self.rpc.me = replace(self.me, address=address)
        self.transport.address = address
        self._is_address_provisional = False
        self._services.on_host_chosen(host)
        self.emit(events.AddressChosen(address))
        has_left_loopback = net.is_loopback_address(old_host) and not net.is_loopback_address(host)
        if has_left_loopback and not self._spec.has_embedded_backend:
            _log_leaving_loopback("the rendezvous backend serves other hosts too", address)

    def _schedule_tick(self) -> None:
        if self.node.is_finished:
            if self.node.result and not self._result.done():
                self._result.set_result(self.node.result)
            return
        due_at = self.node.deadline
        if self._timer:
            if self._timer_due_at <= due_at:
                return
            self._timer.cancel()
        # An overdue tick also goes through the event loop. The sockets are then read first, and
        # one tick handles an entire burst of messages.
        self._timer_due_at = due_at
        self._timer = self._loop.call_later(max(0, due_at - unix_time()), self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.emit(events.Tick())

    def _execute(self, action: actions.Action) -> None:
        match action:
            case actions.SendMessage():
                self._outbox.send(action)
            case actions.PersistState():
                self._outbox.persist(action)
            case actions.WatchBackend(enabled):
                for watcher in self.watchers:
                    watcher.set_watching(enabled)
            case actions.CompareAndSet(backend_index):
                self.watchers[backend_index].compare_and_set(action)
            case actions.RenewLeaderLease():
                self.watchers[0].renew_lease(self.me.instance)
            case _:
                if isinstance(action, actions.StartWorkers) and action.node_rank != 0:
                    self._store_host_probe.on_workers_starting()
                self._execute_local(action)

    def _send(self, address: str, message: PeerMessage) -> None:
        if self._is_address_provisional:
            self.transport.stats.count_drop("sent", DropReason.UNREACHABLE, address)
            return
        if isinstance(message, Heartbeat):
            self._refresh_digest_if_joining(message)
            self.descriptions.report_if_changed()
        self.transport.send(address, message)

    def _receive(self, message: PeerMessage) -> None:
        if isinstance(message, PeerQuery | PeerReply):
            self.rpc.on_message(message)
            return
        if isinstance(message, Heartbeat):
            self._refresh_digest_if_joining(message)
        self.emit(events.MessageReceived(message))

    def _refresh_digest_if_joining(self, heartbeat: Heartbeat) -> None:
        """The script's digest is compared only while a node asks to join."""
        if self._digest_refresher and heartbeat.launch_command:
            self._digest_refresher.refresh()

    def _list_nodes(self) -> list[Peer]:
        if self.cluster_state is None:
            return [self.me]
        return [member.peer for member in self.cluster_state.members if not member.lost_reason]


def _make_policy(spec: RendezvousSpec, me: Peer) -> AgentPolicy:
    shared = {name: getattr(spec, name) for name in RunPolicy.__struct_fields__}
    return AgentPolicy(me, spec.settings, not spec.has_embedded_backend, **shared)


def _make_peer(spec: RendezvousSpec, address: str) -> Peer:
    return Peer(
        spec.node_name,
        address,
        instance=secrets.token_hex(6),
        requested_node_rank=None if spec.is_standalone else spec.node_rank,
        failure_domain=spec.failure_domain,
        platform_id=spec.platform_id,
        rack=spec.rack,
    )
