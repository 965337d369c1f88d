"""Each injects a fault, mends what a person would have to, and returns the incidents that it is
to have caused: cause, node and ranks. None stands for any ranks."""

import os
import signal

from tests.harness import fill, replace_text, wait_until
from tests.soak.rig import NODES


def _victim(status, dice):
    node = dice.choice([node for node in status["nodes"] if node["state"] == "active"])
    return node["name"], node["workers"][0]["rank"], node["workers"][0]["pid"]


def killed_worker(rig, status, dice):
    node, rank, pid = _victim(status, dice)
    os.kill(pid, signal.SIGKILL)
    return [("crash", node, [rank])]


def stopped_worker(rig, status, dice):
    node, rank, pid = _victim(status, dice)
    os.kill(pid, signal.SIGSTOP)
    return [("hang", node, [rank])]


def killed_in_recovery(rig, status, dice):
    first, generation = killed_worker(rig, status, dice), status["job"]["generation"]
    agent = rig.job[_victim(status, dice)[0]]
    pid = agent.running(generation + 1)[0]
    rank = agent.node(agent.status())["workers"][0]["rank"]
    os.kill(pid, signal.SIGKILL)
    return [*first, ("crash", agent.name, [rank])]


def killed_agent(rig, status, dice, node=None):
    node, known = node or dice.choice(NODES), len(rig.incidents())
    rig.job[node].process.kill()
    rig.job[node].process.wait()
    rig.await_incidents(known + 1)
    rig.boot(node)
    return [("node_lost", node, None)]


def lost_store(rig, status, dice):
    if rig.etcd is None:
        return killed_agent(rig, status, dice, status["job"]["leader"])
    (member,) = wait_until(rig.etcd_leader, "etcd's leader")
    known = len(rig.incidents())
    rig.etcd.kill(member)
    expected = killed_worker(rig, status, dice)  # a recovery needs the store
    rig.await_incidents(known + 1)
    rig.etcd.start(member)
    return expected


def frozen_node(rig, status, dice):
    node, known = dice.choice(NODES), len(rig.incidents())
    with rig.job.frozen(node):
        rig.await_incidents(known + 1)
    return [("node_lost", node, None)]


def partitioned_node(rig, status, dice):
    node, known = dice.choice(NODES), len(rig.incidents())
    with rig.network.split(node):
        rig.await_incidents(known + 1)
    return [("node_lost", node, None)]


def gpu_fault(rig, status, dice):
    (node, rank, _), known = _victim(status, dice), len(rig.incidents())
    rig.hardware[node].xid(0, dice.choice([48, 79, 119]))
    rig.await_incidents(known + 1)
    agent = rig.job[node]
    agent.status(lambda now: agent.node(now)["state"] == "quarantined")
    agent.status(lambda now: now["job"]["generation"] > status["job"]["generation"])
    agent.ctl("release")
    return [("gpu_fault", node, [rank])]


def slow_rank(rig, status, dice):
    (node, rank, _), known = _victim(status, dice), len(rig.incidents())
    replace_text(rig.folder / "slow", rank)
    rig.await_incidents(known + 1)
    replace_text(rig.folder / "slow", "nobody")
    rig.job[node].ctl("restart")  # so that its readings are forgotten
    return [("straggler", node, [rank])]


def full_disk(rig, status, dice):
    agent = rig.job[dice.choice(NODES)]
    agent.status(lambda now: fill(rig.disk) or now["checkpoint"]["problem"])
    known = len(rig.incidents())
    expected = killed_worker(rig, status, dice)
    rig.await_incidents(known + 1)
    (rig.disk / "filler").unlink()
    return expected


def damaged_checkpoint(rig, status, dice):
    """It matters only once every node has lost its memory."""
    wait_until(lambda: len(list(rig.disk.glob("step-*"))) > 1, "two checkpoints")
    rig.job.kill(*NODES)
    newest = max(rig.disk.glob("step-*"))
    shard = dice.choice(sorted(newest.glob("*.distcp")))
    data = bytearray(shard.read_bytes())
    data[dice.randrange(len(data))] ^= 1
    shard.write_bytes(data)
    for node in NODES:
        rig.boot(node)
    generation = status["job"]["generation"]
    saved = rig.job["a"].status(
        lambda now: now["job"]["generation"] > generation and now["checkpoint"]["restored_from"]
    )["checkpoint"]
    assert saved["restored_from"] == "disk" and saved["resumed_from"] < int(newest.name[5:])
    return [("node_lost", node, None) for node in NODES]


# How often each comes, and the most in one run. A straggler is reported once an hour.
SCHEDULE = {
    killed_worker: (30, None),
    killed_in_recovery: (12, None),
    gpu_fault: (14, None),
    stopped_worker: (8, None),
    killed_agent: (6, None),
    lost_store: (5, None),
    frozen_node: (5, None),
    partitioned_node: (5, None),
    full_disk: (4, None),
    slow_rank: (3, 1),
    damaged_checkpoint: (3, 1),
}
LOSE_A_NODE = (killed_agent, lost_store, frozen_node, partitioned_node)
