"""The status of a job that is too large to start here, made by the daemon's own code."""

from elasticd.agent.aio import unix_time
from elasticd.agent.core.consensus.roles import Follower
from elasticd.agent.core.model.cluster_state import (
    ClusterMember,
    ClusterState,
    Peer,
    PersistentState,
    StateVersion,
    VoterSet,
)
from elasticd.agent.core.model.goodput import GoodputStats, TimeBreakdown
from elasticd.agent.core.model.job import Job, JobState
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.node import Node
from elasticd.daemon.status import build_status


def large_status(size):
    peers = [Peer(f"node{n:03d}", f"localhost:{n + 1}", str(n)) for n in range(size)]
    settings, now = JobSettings((size, size), nproc_per_node=8), unix_time()
    job = Job("run", 1, 0, live=True, node_count=size, state=JobState.RUNNING, reason="running")
    members = tuple(ClusterMember(peer, seat, active=True) for seat, peer in enumerate(peers))
    record = ClusterState(
        StateVersion("1", 1, 1), peers[0], settings, job, VoterSet((), ""), None, members
    )
    node = Node(AgentPolicy(peers[1], settings), PersistentState(record, committed=True), now)
    node.consensus.role = Follower(peers[0], now, now)
    figures = {
        "celsius": 61,
        "sm_mhz": 1980,
        "watts": 640.0,
        "utilization": 1.0,
        "memory_used": 2**35,
    }
    described = {
        peer.name: {
            "workers": [{"rank": 8 * n + r, "pid": 4242 + r, "state": "running"} for r in range(8)],
            "gpus": [{"uuid": f"GPU-{n:032}-{r}", "health": "ok", **figures} for r in range(8)],
            "restart": {"warm": True, "reason": None, "left_out": {}},
        }
        for n, peer in enumerate(peers)
    }
    account = GoodputStats(
        now, now, 0, TimeBreakdown("training", 90, step=100, step_s=0.9), {"start_up": 10}
    )
    return build_status("large", node, described, account, None)
