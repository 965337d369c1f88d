"""The status of a job that is too large to start here, made by the daemon's own code."""

from elasticd.agent.core.actions import Memory
from elasticd.agent.core.goodput import Account, Laps
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.membership import Follower
from elasticd.agent.core.node import Node
from elasticd.agent.core.record import Electorate, Job, JobState, Member, Peer, Record, Stamp
from elasticd.agent.core.settings import Settings
from elasticd.agent.offload import unix_time
from elasticd.status import status_of


def large_status(size):
    peers = [Peer(f"node{n:03d}", f"localhost:{n + 1}", str(n)) for n in range(size)]
    settings, now = Settings((size, size), nproc_per_node=8), unix_time()
    job = Job("run", 1, 0, live=True, size=size, state=JobState.RUNNING, reason="running")
    members = tuple(Member(peer, seat, active=True) for seat, peer in enumerate(peers))
    record = Record(Stamp("1", 1, 1), peers[0], settings, job, Electorate((), ""), None, members)
    node = Node(Policy(peers[1], settings), Memory(record, committed=True), now)
    node.membership.role = Follower(peers[0], now, now)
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
    account = Account(now, now, 0, Laps("training", 90, step=100, step_s=0.9), {"start_up": 10})
    return status_of("large", node, described, account, None)
