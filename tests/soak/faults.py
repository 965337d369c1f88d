"""The faults of the soak.

Each function injects one fault, repairs what an operator would have to, and returns the incidents
that it expects as (cause, node, ranks). None means any ranks.
"""

import os
import signal

from tests.harness import fill, replace_text, wait_until
from tests.soak.rig import NODES


def _victim(status, rng):
    node = rng.choice([node for node in status["nodes"] if node["state"] == "active"])
    return node["name"], node["workers"][0]["rank"], node["workers"][0]["pid"]


def killed_worker(rig, status, rng):
    node, rank, pid = _victim(status, rng)
    os.kill(pid, signal.SIGKILL)
    return [("crash", node, [rank])]


def stopped_worker(rig, status, rng):
    node, rank, pid = _victim(status, rng)
    os.kill(pid, signal.SIGSTOP)
    return [("hang", node, [rank])]


def killed_in_recovery(rig, status, rng):
    first, generation = killed_worker(rig, status, rng), status["job"]["generation"]
    agent = rig.job[_victim(status, rng)[0]]
    pid = agent.running(generation + 1)[0]
    rank = agent.node(agent.status())["workers"][0]["rank"]
    os.kill(pid, signal.SIGKILL)
    return [*first, ("crash", agent.name, [rank])]


def killed_agent(rig, status, rng, node=None):
    node, known = node or rng.choice(NODES), len(rig.incidents())
    rig.job[node].process.kill()
    rig.job[node].process.wait()
    rig.await_incidents(known + 1)
    rig.boot(node)
    return [("node_lost", node, None)]


def lost_backend(rig, status, rng):
    if rig.etcd is None:
        return killed_agent(rig, status, rng, status["job"]["leader"])
    (member,) = wait_until(rig.etcd_leader, "etcd's leader")
    known = len(rig.incidents())
    rig.etcd.kill(member)
    expected = killed_worker(rig, status, rng)  # a recovery needs the rendezvous backend
    rig.await_incidents(known + 1)
    rig.etcd.start(member)
    return expected


def frozen_node(rig, status, rng):
    node, known = rng.choice(NODES), len(rig.incidents())
    with rig.job.frozen(node):
        rig.await_incidents(known + 1)
    return [("node_lost", node, None)]


def partitioned_node(rig, status, rng):
    node, known = rng.choice(NODES), len(rig.incidents())
    with rig.network.split(node):
        rig.await_incidents(known + 1)
    return [("node_lost", node, None)]


def gpu_fault(rig, status, rng):
    (node, rank, _), known = _victim(status, rng), len(rig.incidents())
    rig.hardware[node].xid(0, rng.choice([48, 79, 119]))
    rig.await_incidents(known + 1)
    agent = rig.job[node]
    agent.status(lambda now: agent.node(now)["state"] == "quarantined")
    agent.status(lambda now: now["job"]["generation"] > status["job"]["generation"])
    agent.ctl("release")
    return [("gpu_fault", node, [rank])]


def slow_rank(rig, status, rng):
    (node, rank, _), known = _victim(status, rng), len(rig.incidents())
    replace_text(rig.folder / "slow", rank)
    rig.await_incidents(known + 1)
    replace_text(rig.folder / "slow", "nobody")
    rig.job[node].ctl("restart")  # so that its readings are forgotten
    return [("straggler", node, [rank])]


def full_disk(rig, status, rng):
    agent = rig.job[rng.choice(NODES)]
    agent.status(lambda now: fill(rig.disk) or now["checkpoint"]["problem"])
    known = len(rig.incidents())
    expected = killed_worker(rig, status, rng)
    rig.await_incidents(known + 1)
    (rig.disk / "filler").unlink()
    return expected


def corrupt_checkpoint(rig, status, rng):
    """Kills all nodes too, because the job reads the disk only when no snapshot is left."""
    wait_until(lambda: len(list(rig.disk.glob("step-*"))) > 1, "two checkpoints")
    rig.job.kill(*NODES)
    newest = max(rig.disk.glob("step-*"))
    shard = rng.choice(sorted(newest.glob("*.distcp")))
    data = bytearray(shard.read_bytes())
    data[rng.randrange(len(data))] ^= 1
    shard.write_bytes(data)
    for node in NODES:
        rig.boot(node)
    generation = status["job"]["generation"]
    saved = rig.job["a"].status(
        lambda now: now["job"]["generation"] > generation and now["checkpoint"]["restored_from"]
    )["checkpoint"]
    assert saved["restored_from"] == "disk" and saved["resumed_from"] < int(newest.name[5:])
    return [("node_lost", node, None) for node in NODES]


# Each fault's weight, and its maximum count in one run. A straggler is reported once an hour.
SCHEDULE = {
    killed_worker: (30, None),
    killed_in_recovery: (12, None),
    gpu_fault: (14, None),
    stopped_worker: (8, None),
    killed_agent: (6, None),
    lost_backend: (5, None),
    frozen_node: (5, None),
    partitioned_node: (5, None),
    full_disk: (4, None),
    slow_rank: (3, 1),
    corrupt_checkpoint: (3, 1),
}
LOSE_A_NODE = (killed_agent, lost_backend, frozen_node, partitioned_node)
