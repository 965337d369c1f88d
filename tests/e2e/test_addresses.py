"""The address that a node advertises, where the endpoint is no guide to it.

The hosts are network namespaces.
"""

import socket
import sys

import pytest

from tests.cluster import Etcd, Job, c10d
from tests.harness import run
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
PUBLIC = "10.8.8.8"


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
        job.start("x", wrapper=network.enter("a")).status(lambda status: status["job"]["leader"])
        assert network.listening_ips("a") == {"127.0.0.1"}


@pytest.mark.parametrize("own_view", ["service", "localhost"])
def test_a_master_address_may_forward_only_its_port(launcher, tmp_path, own_view):
    """Node 0 sees the name as the others do, or is given localhost, as in many tutorials."""
    with Network("abs") as network:
        pod, service = network.addresses["a"], network.addresses["s"]
        network.forward("s", f"{service}:29500", f"{pod}:29500")
        (tmp_path / "hosts").write_text(f"{service} service\n127.0.0.1 localhost\n")
        job = two_nodes(launcher)
        nodes = [("a", socket.gethostname(), own_view), ("b", "other", "service")]
        for rank, (host, name, master) in enumerate(nodes):
            wrapper = network.enter_with_names(host, tmp_path / "hosts")
            job.start(name, "--master-addr", master, "--node-rank", rank, wrapper=wrapper)
        assert finish(launcher, job) == pod


def test_a_master_address_is_kept_if_nat_forwards_all_of_its_ports():
    code = f"""if True:
        from elasticd.agent.rendezvous.own_address import choose_host
        from elasticd.config.flags import parse_flags
        from elasticd.config.job import build_config
        flags = parse_flags(["--nnodes", "2", "--master-addr", "{PUBLIC}"], {{}})
        print(choose_host(build_config(flags, {{}}).job.rendezvous).host)
    """
    with Network("a") as network:
        network.translate(PUBLIC, "a")
        done = run(*network.enter("a"), sys.executable, "-c", code)
    assert done.stdout.split() == [PUBLIC], done.stderr


def test_an_ipv6_address_is_chosen_once_the_endpoint_resolves(launcher, tmp_path):
    hosts_file = tmp_path / "hosts"
    hosts_file.write_text("")
    with Network("ab", ipv6_only=True) as network:
        job = two_nodes(launcher, *c10d("master"))
        for rank, name in enumerate("ba"):
            job.start(name, "--node-rank", rank, wrapper=network.enter_with_names(name, hosts_file))
        for agent in job.nodes.values():
            agent.status(lambda status: "no such host" in status["job"]["reason"])
        hosts_file.write_text(f"{network.addresses['a']} master\n")
        assert finish(launcher, job) == network.addresses["b"]


def test_the_endpoint_may_resolve_late_and_not_at_all_after_a_restart(launcher, tmp_path):
    hosts_file = tmp_path / "hosts"
    hosts_file.write_text("")
    with Network("ab") as network:
        network.add_address("b", UNREACHABLE)
        job = two_nodes(launcher, *c10d("master"), "--max-restarts", 1)
        wrappers = {name: network.enter_with_names(name, hosts_file) for name in "ab"}
        for rank, name in enumerate("ba"):
            job.start(name, "--node-rank", rank, wrapper=wrappers[name])
        job["b"].status(lambda status: "no such host" in status["job"]["reason"])
        hosts_file.write_text(f"{network.addresses['a']} master\n")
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
