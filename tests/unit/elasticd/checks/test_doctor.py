"""`doctor`'s checks of the secret, the backend and the addresses, and where a node listens."""

import socket

import psutil
import pytest

from elasticd.agent import net
from elasticd.agent.core.messages import StateAnnouncement
from elasticd.agent.core.model.cluster_state import Peer, create_run
from elasticd.agent.core.model.settings import ANY_COMMAND, JobSettings
from elasticd.agent.transport.codec import MessageSigner
from elasticd.checks import doctor
from elasticd.config import secret_file
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from tests.harness import free_port, need

PAIR = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint"


def check(name, flags):
    spec = build_config(parse_flags(flags.split(), {}), {"ELASTICD_SYSFS": "/no"}).job
    results = doctor.run_checks(doctor.CheckContext(spec, None), only=name)
    assert {result.check for result in results} == {name}
    return [(result.level, result.text) for result in results]


@pytest.mark.parametrize(
    ("flags", "level", "words"),
    [
        ("", "ok", "a job of one node needs none"),
        (f"{PAIR} localhost", "warning", "nodes on other hosts cannot reach"),
        (f"{PAIR} 192.0.2.1", "error", "nodes on other hosts cannot reach"),  # only looked up
    ],
)
def test_a_loopback_address_is_not_said_to_be_reachable(flags, level, words):
    found_level, text = check("addresses", f"{flags} --local-addr 127.0.0.1")[0]
    assert (found_level, words in text) == (level, True)


def test_the_secret_is_shown_by_fingerprint_and_must_be_private():
    ((level, text),) = check("secret", "--nnodes 2")
    assert (level, "fingerprint" in text) == ("ok", True)
    assert secret_file.user_secret_path().read_text()[:8] not in text
    assert check("secret", "--nnodes 2 --insecure")[0][0] == "warning"
    secret_file.user_secret_path().chmod(0o644)
    for flags, expected in (("--nnodes 2", "error"), ("", "warning")):
        ((level, text),) = check("secret", flags)
        assert (level, "chmod 600" in text) == (expected, True)


@pytest.mark.parametrize(("backend", "level"), [("c10d", "warning"), ("etcd", "error")])
def test_a_refused_connection_is_only_a_warning_if_a_node_hosts_the_backend(backend, level):
    flags = f"--nnodes 2 --rdzv-backend {backend} --rdzv-endpoint 127.0.0.1:{free_port()}"
    assert [found for found, _ in check("store", flags)] == [level]


@pytest.mark.parametrize(("host", "shown"), [("gpu1", "scp gpu1:"), ("$(x) -o", "scp NODE:")])
def test_a_job_with_another_secret_is_an_error_with_a_safe_command(tmp_path, host, shown):
    leader = Peer("a", f"{host}:1", "i")
    cluster = create_run(leader, JobSettings(command_digests=ANY_COMMAND), None)
    (tmp_path / "job").write_bytes(
        MessageSigner("none", b"other").encode_signed(
            StateAnnouncement(leader, cluster, True, True)
        )
    )
    flags = f"{PAIR} 127.0.0.1:{free_port()} --rdzv-conf discovery_file={tmp_path}/job"
    level, text = check("store", flags)[-1]
    assert (level, shown in text) == ("error", True)


def test_a_node_listens_only_on_the_address_that_it_advertises(monkeypatch):
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    ips = [e.address for e in entries if e.family == socket.AF_INET and e.address[:4] != "127."]
    need(ips, "a network interface")
    names = {"plain": ips[:1], "debian": ["127.0.1.1"], "mixed": ["127.0.1.1", "fe80::1", ips[0]]}
    monkeypatch.setattr(net, "_resolve", lambda host: names.get(host, [host]))

    def bound(host, for_other_hosts=True):
        net.choose_interface(host, for_other_hosts)
        with net.listen(host, 0) as listener:
            return listener.getsockname()[0]

    assert [bound(host) for host in (ips[0], "plain", "mixed")] == [ips[0]] * 3
    assert bound("debian", for_other_hosts=False) == "127.0.1.1"
    assert bound("debian") in ("::", "0.0.0.0")  # other hosts resolve it to another address
