"""The parts of an agent that hold and move snapshots, with a real data process and real sockets."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

from elasticd.agent import net
from elasticd.agent.core.model.cluster_state import Peer, PersistentState
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.logs.pump import OutputRoute
from elasticd.agent.process.ipc_server import IpcServer
from elasticd.agent.rendezvous.client import RendezvousClient, create_identity
from elasticd.agent.snapshots import checksums
from elasticd.agent.snapshots.buffer_pool import Buffer, BufferPool, SnapshotShard
from elasticd.agent.snapshots.data_process.client import DataProcessClient
from elasticd.agent.snapshots.transfer import SnapshotTransfer
from elasticd.agent.spec import RendezvousSpec

SYSFS = Path("/sys")


class DataNode:
    """Takes every caller for a member of the job."""

    def __init__(self, name, secret, ipc_server):
        spec = RendezvousSpec("job", name, JobSettings(), secret=secret)
        client = RendezvousClient(spec, create_identity(spec), PersistentState(), print)
        self.listener = net.listen("127.0.0.1", 0)
        me = Peer(name, f"127.0.0.1:{self.listener.getsockname()[1]}", name)
        cluster = SimpleNamespace(find_member=lambda peer: peer)
        self.client = SimpleNamespace(me=me, cluster_state=cluster, transport=client.transport)
        self.data = DataProcessClient(ipc_server, lambda _: [OutputRoute()] * 2, os.environ, SYSFS)
        self.pool = BufferPool(None, SYSFS, lambda: None, self.data)
        self.transfer = SnapshotTransfer(self.client, self.pool)

    async def add_shard(self, content, step=1, rank=0, repeat=1):
        """Returns a buffer that holds `content`, `repeat` times, as a finished shard."""
        size = len(content) * repeat
        await self.pool.allocate(buffer := Buffer(0, checksums.size_with_checksums(size)))
        for offset in range(0, size, len(content)):
            os.pwrite(buffer.fd, content, offset)
        await self.data.append_checksums(buffer.fd, size, [])
        key = SnapshotKey(1, 1, step, False, "run", 16)
        buffer.set_shard(SnapshotShard(key, rank, size, False))
        return buffer

    async def replicate(self, buffer, to, rate=None):
        await self.transfer.send_replica(to.client.me, buffer, buffer.shard, rate)
        return to.pool.find(buffer.shard.key, buffer.shard.rank)


@contextlib.asynccontextmanager
async def data_node(name="a", secret=b"secret" * 8):
    with contextlib.closing(IpcServer()) as ipc_server:
        node = DataNode(name, secret, ipc_server)
        node.client.transport.serve(node.listener, node.transfer.handle_connection)
        try:
            yield node
        finally:
            await node.client.transport.close()
            await node.data.close()
            node.pool.close()
