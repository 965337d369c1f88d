"""The advertised host, on a simulated host `node1` with two networks and a Docker bridge."""

import socket

import pytest

from elasticd.agent import net
from elasticd.agent.rendezvous.own_address import choose_host, store_listening_host
from tests.unit.elasticd.config.test_flags import config

MAIN, FAST, BRIDGE = "10.0.0.1", "10.1.0.1", "172.17.0.1"
NAMES = {"localhost": "127.0.0.1", "node1": "127.0.1.1", "node1-ib": FAST, "node2-ib": "10.1.0.2"}
C10D, ETCD = "--rdzv-backend c10d --rdzv-endpoint", "--rdzv-backend etcd --rdzv-endpoint"


@pytest.fixture(autouse=True)
def simulated_host(monkeypatch):
    def resolve(host):
        return [ip] if net._as_ip(ip := NAMES.get(host, host)) else []

    def find_source_address(host):
        routes = {own[:-1]: own for own in (MAIN, FAST, BRIDGE)}
        return next((routes.get(ip[:-1]) for ip in resolve(host)), None)

    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    monkeypatch.setattr(net, "_resolve_or_empty", resolve)
    monkeypatch.setattr(net, "_can_bind", lambda ip: ip in (MAIN, FAST) or ip[:2] in ("12", "0."))
    monkeypatch.setattr(net, "find_source_address", find_source_address)
    monkeypatch.setattr(net, "find_main_address", lambda: MAIN)


def spec(flags):
    return config("--nnodes", "2", *flags.split(), __file__).job.rendezvous


@pytest.mark.parametrize(
    ("flags", "etcd_members", "expected"),
    [
        ("--master-addr node1", [], "node1"),
        ("--master-addr node1-ib", [], FAST),
        ("--master-addr 0.0.0.0", [], MAIN),
        (f"{C10D} node2-ib", [], FAST),
        (f"{ETCD} node1-ib", ["10.0.0.2"], FAST),
        (f"{ETCD} node1,node2-ib", [], FAST),
        (f"{ETCD} node1", ["172.17.0.2"], "node1"),  # etcd runs in a container
        (f"{ETCD} localhost", ["node1", "node2-ib"], FAST),
        (f"{ETCD} localhost", ["node1"], "node1"),
        (f"{ETCD} localhost", ["0.0.0.0", "localhost"], "localhost"),
        (f"{ETCD} localhost", ["a-container"], "localhost"),
    ],
)
def test_the_advertised_host(flags, etcd_members, expected):
    assert choose_host(spec(flags), etcd_members).host == expected


@pytest.mark.parametrize(
    ("flags", "is_on_network"),
    [
        ("", True),
        ("--master-addr localhost", True),
        (f"{C10D} localhost", True),
        (f"{C10D} localhost --nnodes 1:2 --node-name a --local-addr {MAIN}", True),
        (f"{C10D} localhost --nnodes 1:2", False),
        (f"{C10D} localhost:1,localhost:2", False),
        ("--node-name a", False),
        ("--node-rank 1", False),
        ("--local-addr localhost", False),
        ("--insecure", False),
    ],
)
def test_a_loopback_endpoint_is_served_to_other_hosts_only_if_the_job_needs_them(
    flags, is_on_network
):
    given = spec(flags)
    hosts = [choose_host(given).host, store_listening_host(given, given.endpoints[0][0])]
    assert [net.is_loopback_address(host) for host in hosts] == [not is_on_network] * 2
