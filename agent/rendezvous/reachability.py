"""Warns if this node cannot reach the node that serves the workers' TCPStore.

A node joins over a connection that it opens itself, so it can join with an address that nobody
reaches. If it then gets node rank 0, the other nodes' workers wait for its store without a word.
"""

import asyncio
import logging
from collections.abc import Callable

from elasticd.agent import net
from elasticd.agent.aio import TaskSet
from elasticd.agent.core.model.cluster_state import ClusterState, Peer

log = logging.getLogger(__name__)


class StoreHostProbe:
    def __init__(self, get_state: Callable[[], ClusterState | None], timeout_s: float) -> None:
        self._get_state = get_state
        self._timeout_s = timeout_s
        self._last_probed: Peer | None = None
        self._tasks = TaskSet()

    def on_workers_starting(self) -> None:
        """Probes the node with node rank 0, once. Call this only on the other nodes."""
        cluster, peer = self._get_state(), self._find_store_host()
        # A node that cannot reach the leader does not get this far.
        if cluster and peer and peer not in (cluster.leader, self._last_probed):
            self._last_probed = peer
            self._tasks.spawn(self._probe(peer))

    async def close(self) -> None:
        await self._tasks.cancel()

    def _find_store_host(self) -> Peer | None:
        cluster = self._get_state()
        members = cluster.members if cluster and cluster.job.live else ()
        return next((m.peer for m in members if m.active and m.node_rank == 0), None)

    async def _probe(self, peer: Peer) -> None:
        await asyncio.sleep(self._timeout_s)  # so that the probe does not slow the workers' start
        try:
            _, writer = await net.connect(*net.split_address(peer.address), self._timeout_s)
        except OSError as error:
            cause = net.describe_error(error)
        else:
            writer.close()
            return
        await asyncio.sleep(self._timeout_s)  # if the node has died, the leader says so meanwhile
        if self._find_store_host() == peer:
            log.warning(
                "cannot reach node %s at %s (%s), which serves the workers' store: open the "
                "firewall, or give that node a --local-addr that the other nodes can reach",
                peer.name,
                peer.address,
                cause,
            )
