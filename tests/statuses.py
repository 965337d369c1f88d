"""The status of a job that is too large to start here, built by the daemon's own code."""

from elasticd.agent.aio import unix_time
from elasticd.agent.core.model.cluster_state import (
    ClusterMember,
    ClusterState,
    Peer,
    StateVersion,
    VoterSet,
)
from elasticd.agent.core.model.goodput import GoodputStats, TimeBreakdown
from elasticd.agent.core.model.job import Job, JobState
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.view import AgentView
from elasticd.daemon.status import build_status

GPU = {"celsius": 61, "sm_mhz": 1980, "watts": 640.0, "utilization": 1.0, "memory_used": 2**35}


def large_status(size):
    """Returns the status of a healthy job on `size` nodes with 8 GPUs each."""
    peers = [Peer(f"node{n:03d}", f"localhost:{n + 1}", str(n)) for n in range(size)]
    settings, now = JobSettings((size, size), nproc_per_node=8), unix_time()
    cluster = ClusterState(
        version=StateVersion("1", 1, 1),
        leader=peers[0],
        settings=settings,
        job=Job("run", 1, 0, live=True, node_count=size, state=JobState.RUNNING, reason="running"),
        voters=VoterSet((), ""),
        members=tuple(ClusterMember(peer, n, active=True) for n, peer in enumerate(peers)),
    )
    training = TimeBreakdown("training", 90, step=100, step_s=0.9)
    goodput = GoodputStats(now, now, 0, training, past_seconds={"start_up": 10})
    view = AgentView(me=peers[1], settings=settings, cluster_state=cluster, goodput=goodput)
    return build_status("large", view, {p.name: describe_node(n) for n, p in enumerate(peers)})


def describe_node(node_rank):
    ranks = range(8 * node_rank, 8 * node_rank + 8)
    return {
        "workers": [{"rank": rank, "pid": 4242 + rank % 8, "state": "running"} for rank in ranks],
        "step": 100,
        "gpus": [{"uuid": f"GPU-{rank:034}", "health": "ok", **GPU} for rank in ranks],
        "kernel_log": "ok",
        "findings": [],
        "snapshot_bytes": 0,
        "restart": {"warm": True, "reason": None, "left_out": {}},
        "leaving": None,
        "broken": False,
    }
