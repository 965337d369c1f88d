"""The address that a node advertises, where the endpoint is no guide to it.

The hosts are network namespaces.
"""

import pytest

from tests.cluster import Etcd, Job, c10d
from tests.network import Network

pytestmark = pytest.mark.full

REACHES_THE_STORE = """
    import socket
    store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    socket.create_connection(store, timeout=60).close()
    note(master=store[0])
    until_file("finish")
"""
UNREACHABLE = "10.9.9.9"


def two_nodes(launcher, *flags, script=REACHES_THE_STORE):
    return Job(launcher, ["--nnodes", 2, "--cold", *flags], [launcher.script(script)])


def finish(launcher, job):
    """Returns the MASTER_ADDR that both workers have reached."""
    (master,) = {note["master"] for note in launcher.notes(2)}
    launcher.touch("finish")
    for agent in job.nodes.values():
        agent.wait()
    return master


def test_hosts_that_reach_etcd_on_localhost_form_a_job(launcher, tmp_path):
    with (
        Network("abe") as network,
        Etcd(tmp_path, host=network.addresses["e"], wrapper=network.enter("e")) as etcd,
    ):
        job = two_nodes(launcher, "--rdzv-backend", "etcd", "--rdzv-endpoint", "localhost")
        for rank, name in enumerate("ab"):
            network.add_address(name, UNREACHABLE)
            job.start(name, "--node-rank", rank, wrapper=network.enter(name))
        job["a"].status(lambda status: "refused" in status["job"]["reason"])
        for name in "ab":  # a sidecar may start after the agent
            network.forward(name, "127.0.0.1:2379", etcd.endpoints)
        assert finish(launcher, job) == network.addresses["a"]
        assert f"this node listens at {network.addresses['b']}:" in job["b"].stderr


def test_a_job_with_an_etcd_of_its_own_host_listens_only_on_loopback(launcher, tmp_path):
    with Network("a") as network, Etcd(tmp_path, wrapper=network.enter("a")) as etcd:
        job = two_nodes(launcher, "--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints)
        for name in "xy":
            job.start(name, wrapper=network.enter("a"))
        launcher.notes(2)
        assert network.listening_ips("a") == {"127.0.0.1"}
        assert finish(launcher, job) == "127.0.0.1"


@pytest.mark.parametrize("own_view", ["service", "pod", "wildcard"])
def test_a_master_address_may_forward_only_its_port(launcher, tmp_path, own_view):
    """Node 0 sees the name as the others do, or as its own host name, or is given 0.0.0.0."""
    with Network("abs") as network:
        pod, service = network.addresses["a"], network.addresses["s"]
        network.forward("s", f"{service}:29500", f"{pod}:29500")
        (tmp_path / "hosts-a").write_text(f"{pod if own_view == 'pod' else service} master\n")
        (tmp_path / "hosts-b").write_text(f"{service} master\n")
        job = two_nodes(launcher)
        for rank, name in enumerate("ab"):
            master = "0.0.0.0" if (name, own_view) == ("a", "wildcard") else "master"
            wrapper = network.enter_with_names(name, tmp_path / f"hosts-{name}")
            job.start(name, "--master-addr", master, "--node-rank", rank, wrapper=wrapper)
        assert finish(launcher, job) == pod


@pytest.mark.parametrize("ipv6_only", [False, True], ids=["IPv4", "IPv6"])
def test_the_address_is_chosen_again_once_the_endpoint_resolves(launcher, tmp_path, ipv6_only):
    hosts_file = tmp_path / "hosts"
    hosts_file.write_text("")
    with Network("ab", ipv6_only) as network:
        job = two_nodes(launcher, *c10d("master"))
        if not ipv6_only:
            network.add_address("b", UNREACHABLE)
        for rank, name in enumerate("ba"):
            job.start(name, "--node-rank", rank, wrapper=network.enter_with_names(name, hosts_file))
        for agent in job.nodes.values():
            agent.status(lambda status: "no such host" in status["job"]["reason"])
        hosts_file.write_text(f"{network.addresses['a']} master\n")
        assert finish(launcher, job) == network.addresses["b"]


def test_a_restarted_agent_rejoins_although_the_endpoint_no_longer_resolves(launcher, tmp_path):
    hosts_file = tmp_path / "hosts"
    with Network("ab") as network:
        hosts_file.write_text(f"{network.addresses['a']} master\n")
        network.add_address("b", UNREACHABLE)
        job = two_nodes(launcher, *c10d("master"), "--max-restarts", 1)
        wrappers = {name: network.enter_with_names(name, hosts_file) for name in "ab"}
        for rank, name in enumerate("ba"):
            job.start(name, "--node-rank", rank, wrapper=wrappers[name])
        launcher.notes(2)
        job.kill("b")
        hosts_file.write_text("")
        job.start("b", "--node-rank", 0, wrapper=wrappers["b"])
        launcher.notes(4)
        assert finish(launcher, job) == network.addresses["b"]


@pytest.mark.parametrize("unreachable", ["a", "b"], ids=["the leader", "the store's host"])
def test_an_address_that_cannot_be_reached_is_named(launcher, unreachable):
    with Network("ab") as network:
        network.add_address(unreachable, UNREACHABLE)
        flags = [*c10d(network.addresses["a"]), "--node-timeout", 2]
        job = two_nodes(launcher, *flags, script='until_file("finish")')
        for rank, name in enumerate("ba"):
            own = ["--local-addr", UNREACHABLE] if name == unreachable else []
            job.start(name, "--node-rank", rank, *own, wrapper=network.enter(name))

        def is_explained(text):
            return f" at {UNREACHABLE}:" in text and "--local-addr" in text

        if unreachable == "a":
            job["b"].status(lambda status: is_explained(status["job"]["reason"]))
        else:
            job["a"].until(lambda: is_explained(job["a"].stderr))
