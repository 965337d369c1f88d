"""`torchrun --rdzv-backend=etcd-v3`: elasticd's membership behind torchelastic's interface.

torchrun keeps its workers, restart count and exit status. To the core, they all look like one
worker, which runs from one `next_rendezvous` to the next.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic import rendezvous

from elasticd.agent import net
from elasticd.agent.aio import unix_time
from elasticd.agent.core import actions, events
from elasticd.agent.core.model import cluster_state
from elasticd.agent.core.model.job import JobResult, JobState
from elasticd.agent.core.model.settings import ANY_COMMAND, JobSettings
from elasticd.agent.rendezvous.client import RendezvousClient, create_identity
from elasticd.agent.spec import RendezvousSpec
from elasticd.agent.workers.tcp_store_server import start_tcp_store
from elasticd.config.parsers import parse_seconds
from elasticd.config.rendezvous import MIN_NODE_TIMEOUT_S, apply_rdzv_conf, parse_conf_bool
from elasticd.config.secret_file import with_secret

_STORE_TIMEOUT = timedelta(seconds=60)
_LOOP_TIMEOUT_S = 30.0


class EtcdRendezvousHandler(rendezvous.RendezvousHandler):
    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        conf = {key: str(value) for key, value in parameters.config.items()}
        settings = JobSettings(
            nnodes=(parameters.min_nodes, parameters.max_nodes),
            max_restarts=sys.maxsize,
            node_timeout=parse_seconds(
                "--rdzv-conf node_timeout", conf.get("node_timeout", 5), MIN_NODE_TIMEOUT_S
            ),
            rdzv_backend="etcd",
            command_digests=ANY_COMMAND,  # torchrun does not tell a rendezvous what it runs
        )
        spec = RendezvousSpec(
            job_id=parameters.run_id,
            node_name=f"{socket.gethostname()}-{os.getpid()}",
            settings=settings,
            local_addr=parameters.local_addr,
            secret_file=Path(conf["secret_file"]).absolute() if "secret_file" in conf else None,
            insecure=bool(parse_conf_bool(conf, "insecure")),
            # torchrun stops its workers only when it next asks, and takes its own time.
            stop_grace_s=600,
            restart_grace_s=600,
        )
        self._spec = with_secret(apply_rdzv_conf(spec, parameters.endpoint, conf))
        self._identity = create_identity(self._spec)
        self._updates: SimpleQueue[actions.StartWorkers | JobResult | BaseException] = SimpleQueue()
        self._start_action: actions.StartWorkers | None = (
            None  # the newest that is not yet answered
        )
        self._has_workers = False  # torchrun has started workers for it
        self._needs_restart = False
        self._listener: socket.socket | None = None
        self._tcp_store: TCPStore | None = None
        self._client: RendezvousClient
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_client, name="elasticd", daemon=True)

    def get_backend(self) -> str:
        return "etcd-v3"

    def get_run_id(self) -> str:
        return self._spec.job_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._loop.call_soon_threadsafe(self._on_workers_exited, 1)
        while True:
            news = self._next_update()
            if isinstance(news, BaseException):
                raise news
            if isinstance(news, JobResult):
                self._updates.put(news)
                if news.state is JobState.SUCCEEDED:
                    raise rendezvous.RendezvousGracefulExitError(news.reason)
                raise rendezvous.RendezvousClosedError(news.reason)
            if asyncio.run_coroutine_threadsafe(self._accept_start(news), self._loop).result(
                _LOOP_TIMEOUT_S
            ):
                host, port = net.split_address(news.store_address)
                store = PrefixStore("torchrun", TCPStore(host, port, timeout=_STORE_TIMEOUT))
                where = rendezvous.RendezvousStoreInfo(host, port)
                return rendezvous.RendezvousInfo(store, news.node_rank, news.node_count, where)

    def num_nodes_waiting(self) -> int:
        """torchrun takes any number above 0 as the call to meet again."""
        return int(self._needs_restart)

    def is_closed(self) -> bool:
        return self._thread.ident is not None and not self._thread.is_alive()

    def set_closed(self) -> None:
        self._leave_job(succeeded=False)

    def shutdown(self) -> bool:
        # torchrun calls this from a `finally`, and in no other way says how the workers ended.
        self._leave_job(succeeded=sys.exc_info()[1] is None)
        return True

    def _leave_job(self, succeeded: bool) -> None:
        if self._thread.is_alive():
            if not succeeded:
                stop = events.StopRequested(signal.SIGTERM)
                self._loop.call_soon_threadsafe(self._client.emit, stop)
            self._loop.call_soon_threadsafe(self._on_workers_exited, int(not succeeded))
            self._thread.join(_LOOP_TIMEOUT_S)

    def _next_update(self) -> actions.StartWorkers | JobResult | BaseException:
        while True:
            try:
                return self._updates.get(timeout=1)  # short, so that signal handlers get to run
            except Empty:
                continue

    def _run_client(self) -> None:
        async def run() -> JobResult:
            self._client = RendezvousClient(
                self._spec, self._identity, cluster_state.PersistentState(), self._on_action
            )
            return await self._client.run()

        try:
            self._updates.put(self._loop.run_until_complete(run()))
        except Exception as error:
            self._updates.put(error)
        self._needs_restart = self._has_workers

    async def _accept_start(self, order: actions.StartWorkers) -> bool:
        if order is self._start_action:
            self._has_workers = True
            self._client.emit(events.WorkerStarted(order.node_rank, os.getpid()))
            self._client.emit(events.WorkerCommunicated(order.node_rank))
        return order is self._start_action

    def _on_action(self, action: actions.LocalAction) -> None:
        match action:
            case actions.OpenStorePort(generation):
                if self._listener:
                    self._listener.close()
                self._listener = net.listen(self._identity.host, 0)
                self._client.emit(
                    events.StorePortOpened(generation, self._listener.getsockname()[1])
                )
            case actions.StartWorkers(node_rank=seat):
                if seat == 0 and self._listener:
                    port, fd = self._listener.getsockname()[1], self._listener.detach()
                    self._tcp_store = start_tcp_store(TCPStore, port, fd)
                self._start_action = action
                self._updates.put(action)
            case actions.SignalWorkers():
                self._needs_restart = self._has_workers
                if not self._has_workers:
                    self._on_workers_exited(1)

    def _on_workers_exited(self, code: int) -> None:
        order, self._start_action, self._has_workers, self._needs_restart = (
            self._start_action,
            None,
            False,
            False,
        )
        if order:
            self._client.emit(events.WorkerExited(order.node_rank, unix_time(), code))
            self._client.emit(events.WorkerReaped(order.node_rank))
