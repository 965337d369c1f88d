"""Which nodes are kept out of a job, and which are not."""

import signal

from elasticd.agent.core import events
from elasticd.agent.core.model.faults import FaultDomain, Finding, HealthPolicy
from elasticd.agent.runtime.ipc.worker_messages import BusyShareSample
from tests.simulation.jobs import form, generation, logged, node_ranks

REPLACE = {"health": HealthPolicy(stragglers="replace")}


def actions(machine):
    return [(incident["node"], incident["action"]) for incident in logged(machine, "incident")]


def holder(world, rank):
    return next(
        world.machines[name] for name, node_rank in node_ranks(world).items() if node_rank == rank
    )


def lag(world, is_slow, seconds=20, ratio=1.5):
    for _ in range(seconds):
        for machine in (machine for group in world.training() for machine in group):
            outside = 0.99 if is_slow(machine) else 0.99 / ratio
            sample = BusyShareSample(outside, 0, ["0"])
            machine.tell(events.WorkerMessage(machine.workers.ranks[0], sample))
        world.run(1)


def test_a_burst_of_xids_and_the_crashes_that_follow_are_one_incident():
    world, machines = form("c10d", 4, (3, 3))
    for kind in ("ecc_uncorrectable", "ecc_uncontained", "mmu_fault", "ecc_uncorrectable"):
        machines[1].finds(kind, local_rank=0)
    machines[1].end_workers(1, error_output="CUDA error: uncorrectable ECC error encountered")
    world.run(30)
    (incident,) = logged(machines[2], "incident")
    assert [incident[key] for key in ("cause", "gpu", "ranks")] == ["gpu_fault", "GPU-n1", [1]]
    assert node_ranks(world) == {"n0": 0, "n3": 1, "n2": 2}


def test_a_users_error_or_xid_repeats_without_a_quarantine():
    world, machines = form("c10d", 3, (2, 2))
    for _ in range(5):
        machines[1].end_workers(1, error_output="ValueError: bad batch")
        world.run(10)
        machines[1].finds("mmu_fault", FaultDomain.USER)
        world.run(10)
    assert actions(machines[0]) == [("n1", "restart")] * 10


def test_a_node_that_is_blamed_three_times_is_quarantined_also_after_its_restart():
    world, machines = form("etcd", 3, (2, 2))
    for _ in range(3):
        machines[1].finds("ecc_contained")
        world.run(10)
    assert [action for _, action in actions(machines[0])] == ["restart", "restart", "quarantine"]
    machines[1].die()
    machines[1].start()
    world.run(10)
    assert (
        "blamed 3 times" in machines[0].node.cluster_state.members_by_name["n1"].quarantine.reason
    )
    assert set(node_ranks(world)) == {"n0", "n2"}


def test_a_job_without_a_spare_keeps_the_node_that_it_blames():
    world, machines = form("c10d", 2, (2, 2))
    for _ in range(5):
        machines[1].finds("ecc_contained")
        world.run(10)
    assert (actions(machines[0]), generation(world)) == ([("n1", "restart")] * 5, 6)


def test_a_segfault_that_follows_its_rank_frees_the_first_node():
    world, machines = form("c10d", 4, (2, 2))
    for _ in range(12):
        holder(world, 1).end_workers(-signal.SIGSEGV)
        world.run(10)
    assert [node for node, action in actions(machines[0]) if action == "quarantine"] == ["n1"]
    assert "followed rank 1" in logged(machines[0], "released")[0]["reason"]


def test_a_straggler_is_replaced_only_on_evidence_or_request():
    world, machines = form("c10d", 3, (2, 2))
    lag(world, lambda machine: machine.name == "n1")
    assert actions(machines[0]) == [("n1", "report")]
    machines[1].tell(
        events.ActiveFindings((Finding("power_brake", FaultDomain.GPU, "braked", "GPU-1", 0),))
    )
    lag(world, lambda machine: machine.name == "n1")
    assert actions(machines[0])[1:] == [("n1", "quarantine")]
    assert set(node_ranks(world)) == {"n0", "n2"}


def test_without_a_spare_a_job_shrinks_only_if_that_pays():
    for nodes, left in ((2, 2), (4, 3)):
        world, _ = form("c10d", nodes, (1, nodes), policy=REPLACE)
        world.run(10)
        lag(world, lambda machine: machine.name == "n1", ratio=1.5)
        assert len(node_ranks(world)) == left


def test_slowness_that_follows_a_rank_is_blamed_on_the_data():
    world, machines = form("c10d", 4, (2, 2), policy=REPLACE)
    lag(world, lambda machine: machine.workers.order.node_rank == 1, seconds=60)
    incidents = logged(machines[0], "incident")
    assert [(i["action"], i["blame"]) for i in incidents] == [
        ("quarantine", None),
        ("report", "user"),
    ]
    assert not any(member.quarantine for member in machines[0].node.cluster_state.members)
