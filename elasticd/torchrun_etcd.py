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

from elasticd.agent.cluster import network
from elasticd.agent.cluster.client import Client, identify
from elasticd.agent.core import actions, events
from elasticd.agent.core.record import JobState, Verdict
from elasticd.agent.core.settings import ANY_COMMAND, Settings
from elasticd.agent.offload import unix_time
from elasticd.agent.spec import ClusterSpec
from elasticd.agent.workers.store_server import serve
from elasticd.rendezvous_config import MIN_NODE_TIMEOUT_S, seconds, switch, with_conf
from elasticd.secret_file import with_secret

_STORE_TIMEOUT = timedelta(seconds=60)
_LEAVE_S = 30.0


class Handler(rendezvous.RendezvousHandler):
    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        conf = {key: str(value) for key, value in parameters.config.items()}
        settings = Settings(
            nnodes=(parameters.min_nodes, parameters.max_nodes),
            max_restarts=sys.maxsize,
            node_timeout=seconds(
                "--rdzv-conf node_timeout", conf.get("node_timeout", 5), MIN_NODE_TIMEOUT_S
            ),
            rdzv_backend="etcd",
            command_digests=ANY_COMMAND,  # torchrun does not tell a rendezvous what it runs
        )
        spec = ClusterSpec(
            job_id=parameters.run_id,
            node_name=f"{socket.gethostname()}-{os.getpid()}",
            settings=settings,
            local_addr=parameters.local_addr,
            secret_file=Path(conf["secret_file"]).absolute() if "secret_file" in conf else None,
            insecure=bool(switch(conf, "insecure")),
            # torchrun stops its workers only when it next asks, and takes its own time.
            stop_grace_s=600,
            restart_grace_s=600,
        )
        self._spec = with_secret(with_conf(spec, parameters.endpoint, conf))
        self._identity = identify(self._spec)
        self._news: SimpleQueue[actions.StartWorkers | Verdict | BaseException] = SimpleQueue()
        self._order: actions.StartWorkers | None = None  # the newest that is not yet answered
        self._in_use = False  # torchrun has started workers for it
        self._halted = False
        self._listener: socket.socket | None = None
        self._server: TCPStore | None = None
        self._client: Client
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="elasticd", daemon=True)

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
            self._loop.call_soon_threadsafe(self._workers_ended, 1)
        while True:
            news = self._next_news()
            if isinstance(news, BaseException):
                raise news
            if isinstance(news, Verdict):
                self._news.put(news)
                if news.state is JobState.SUCCEEDED:
                    raise rendezvous.RendezvousGracefulExitError(news.reason)
                raise rendezvous.RendezvousClosedError(news.reason)
            if asyncio.run_coroutine_threadsafe(self._take(news), self._loop).result(_LEAVE_S):
                host, port = network.split(news.master)
                store = PrefixStore("torchrun", TCPStore(host, port, timeout=_STORE_TIMEOUT))
                where = rendezvous.RendezvousStoreInfo(host, port)
                return rendezvous.RendezvousInfo(store, news.seat, news.size, where)

    def num_nodes_waiting(self) -> int:
        """torchrun takes any number above 0 as the call to meet again."""
        return int(self._halted)

    def is_closed(self) -> bool:
        return self._thread.ident is not None and not self._thread.is_alive()

    def set_closed(self) -> None:
        self._end(succeeded=False)

    def shutdown(self) -> bool:
        # torchrun calls this from a `finally`, and in no other way says how the workers ended.
        self._end(succeeded=sys.exc_info()[1] is None)
        return True

    def _end(self, succeeded: bool) -> None:
        if self._thread.is_alive():
            if not succeeded:
                stop = events.StopRequested(signal.SIGTERM)
                self._loop.call_soon_threadsafe(self._client.emit, stop)
            self._loop.call_soon_threadsafe(self._workers_ended, int(not succeeded))
            self._thread.join(_LEAVE_S)

    def _next_news(self) -> actions.StartWorkers | Verdict | BaseException:
        while True:
            try:
                return self._news.get(timeout=1)  # short, so that signal handlers get to run
            except Empty:
                continue

    def _run(self) -> None:
        async def run() -> Verdict:
            self._client = Client(self._spec, self._identity, actions.Memory(), self._act)
            return await self._client.run()

        try:
            self._news.put(self._loop.run_until_complete(run()))
        except Exception as error:
            self._news.put(error)
        self._halted = self._in_use

    async def _take(self, order: actions.StartWorkers) -> bool:
        if order is self._order:
            self._in_use = True
            self._client.emit(events.WorkerStarted(order.seat, os.getpid()))
            self._client.emit(events.WorkerCommunicated(order.seat))
        return order is self._order

    def _act(self, action: actions.LocalAction) -> None:
        match action:
            case actions.Prepare(generation):
                if self._listener:
                    self._listener.close()
                self._listener = network.listen(self._identity.host, 0)
                self._client.emit(events.Prepared(generation, self._listener.getsockname()[1]))
            case actions.StartWorkers(seat=seat):
                if seat == 0 and self._listener:
                    port, fd = self._listener.getsockname()[1], self._listener.detach()
                    self._server = serve(TCPStore, port, fd)
                self._order = action
                self._news.put(action)
            case actions.SignalWorkers():
                self._halted = self._in_use
                if not self._in_use:
                    self._workers_ended(1)

    def _workers_ended(self, code: int) -> None:
        order, self._order, self._in_use, self._halted = self._order, None, False, False
        if order:
            self._client.emit(events.WorkerExited(order.seat, unix_time(), code))
            self._client.emit(events.WorkerGone(order.seat))
