"""Nodes with addresses of their own, in network namespaces, and real dropped packets."""

import contextlib
import os

import pytest

from tests.cluster import ALL_REDUCES, Etcd, Job, c10d, ranks
from tests.harness import need, need_program, run

FABRIC = "eth0:fabric"


def on_fabric(address):
    """Each host has a second address, as if on a network for the workers alone."""
    return address.replace("10.0.0.", "10.0.1.")


class Network(contextlib.AbstractContextManager):
    """Hosts on a switch. The switch has a namespace too, so the machine's own is left alone."""

    def __init__(self, hosts):
        self._made = []
        self.addresses = {host: f"10.0.0.{number}" for number, host in enumerate(hosts, 1)}
        need_program("nft")
        for name in ("switch", *hosts):
            made = run(need_program("ip"), "netns", "add", self._space(name))
            need(made.returncode == 0, "the privilege to make network namespaces")
            self._made.append(name)
        self._run("switch", "ip link add bridge0 up type bridge")
        for host, address in self.addresses.items():
            peer = f"peer name eth0 netns {self._space(host)}"
            self._run("switch", f"ip link add to-{host} up master bridge0 type veth {peer}")
            self._run(host, f"ip address add {address}/24 dev eth0")
            self._run(host, f"ip address add {on_fabric(address)}/24 dev eth0 label {FABRIC}")
            self._run(host, "ip link set eth0 up")
            self._run(host, "ip link set lo up")

    def enter(self, host):
        return ["ip", "netns", "exec", self._space(host)]

    @contextlib.contextmanager
    def split(self, side, on=str):
        others = [host for host in self.addresses if host not in side]
        for hosts, blocked in ((side, others), (others, side)):
            addresses = ",".join(on(self.addresses[host]) for host in blocked)
            for host in hosts:
                self._run(host, "nft add table ip split")
                self._run(host, "nft add chain ip split in { type filter hook input priority 0; }")
                self._run(host, f"nft add rule ip split in ip saddr {{ {addresses} }} drop")
        yield
        for host in self.addresses:
            self._run(host, "nft delete table ip split")

    def _space(self, name):
        return f"elasticd-{os.getpid()}-{name}"

    def _run(self, host, command):
        done = run(*self.enter(host), *command.split())
        assert done.returncode == 0, done.stderr

    def __exit__(self, *_):
        for name in self._made:
            run("ip", "netns", "delete", self._space(name))


@pytest.mark.parametrize(("store", "survivors"), [("c10d", "ab"), ("etcd", "cd")])
def test_of_two_halves_that_could_both_train_one_does(launcher, tmp_path, store, survivors):
    """On c10d, the leader's half wins the tie. On etcd, the half that reaches the store does."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network("abcde"))
        endpoint = network.addresses["a"]
        if store == "etcd":
            etcd = Etcd(tmp_path, host=network.addresses["e"], wrapper=network.enter("e"))
            endpoint = stack.enter_context(etcd).endpoints
        flags = ["--nnodes", "2:4", "--rdzv-backend", store, "--rdzv-endpoint", endpoint]
        flags += ["--rdzv-conf", "last_call_timeout=60", "--node-timeout", 4]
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
