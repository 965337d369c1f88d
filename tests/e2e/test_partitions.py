"""Jobs whose network is cut in two."""

import contextlib

import pytest

from tests.cluster import ALL_REDUCES, Etcd, Job, c10d, ranks
from tests.network import FABRIC, Network, on_fabric

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("backend", "survivors"), [("c10d", "ab"), ("etcd", "cd")])
def test_of_two_halves_that_could_both_train_one_does(launcher, tmp_path, backend, survivors):
    """On c10d, the leader's half wins the tie. On etcd, the half that reaches etcd wins."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network("abcde"))
        endpoint = network.addresses["a"]
        if backend == "etcd":
            etcd = Etcd(tmp_path, host=network.addresses["e"], wrapper=network.enter("e"))
            endpoint = stack.enter_context(etcd).endpoints
        flags = ["--nnodes", "2:4", "--rdzv-backend", backend, "--rdzv-endpoint", endpoint]
        flags += ["--rdzv-conf", "last_call_timeout=60", "--node-timeout", 4, "--max-restarts", 9]
        job = Job(launcher, flags, [launcher.script(ALL_REDUCES)])
        for name in "abcd":
            job.start(name, wrapper=network.enter(name), env={"GLOO_SOCKET_IFNAME": "eth0"})
            job["a"].status(lambda status: status["job"]["leader"])
        launcher.notes(4, total=10)
        losers = sorted(set("abcd") - set(survivors))
        with network.split("ab"):
            status = job.reaches(survivors[0], after=1, **dict.fromkeys(losers, "lost"))
            assert set(ranks(status)) == set(survivors)
            launcher.notes(2, total=3)
            for name in losers:
                status = job[name].status(lambda s: s["job"]["reason"] != "the workers are running")
                assert status["job"]["generation"] == 1
        launcher.notes(8, total=10)
        assert len(launcher.notes(total=3)) == 2
        launcher.touch("finish")
        for agent in job.nodes.values():
            assert {i["node"] for i in agent.wait().events("incident")} == set(losers)


def test_when_all_ranks_wait_and_none_is_behind_the_network_is_the_suspect(launcher):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        note()
        until_file("cut")
        dist.all_reduce(torch.zeros(1))
    """
    with Network("abc") as network:
        flags = [*c10d(network.addresses["a"]), "--nnodes", 3, "--max-restarts", 0]
        job = Job(launcher, [*flags, "--hang-timeout", 2], [launcher.script(script)])
        for name in "abc":
            job.start(name, wrapper=network.enter(name), env={"GLOO_SOCKET_IFNAME": FABRIC})
        launcher.notes(3)
        with network.split("c", on=on_fabric):
            launcher.touch("cut")
            (incident,) = job["b"].wait(1).events("incident")
    assert [incident[key] for key in ("cause", "blame", "ranks")] == ["hang", "network", []]
