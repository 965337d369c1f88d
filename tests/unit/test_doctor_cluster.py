"""What `doctor` says of the secret and this node's address, and where a node listens."""

import socket

import psutil
import pytest

from elasticd import doctor, secret_file
from elasticd.agent.cluster import network
from elasticd.agent.cluster.codec import Seal
from elasticd.agent.core.messages import Notice
from elasticd.agent.core.record import Peer, found
from elasticd.agent.core.settings import ANY_COMMAND, Settings
from elasticd.run_config import config_from
from elasticd.run_flags import Flags
from tests.harness import free_port, need

PAIR = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint"


def check(examine, flags):
    spec = config_from(Flags().parse([*flags.split(), __file__], {}), {"ELASTICD_SYSFS": "/no"}).job
    return [(result.level, result.text) for result in examine(doctor.Patient(spec, None))]


@pytest.mark.parametrize(
    ("flags", "level", "words"),
    [
        ("", "ok", "a job of one node needs none"),
        (f"{PAIR} localhost", "warning", "nodes on other hosts cannot reach"),
        (f"{PAIR} 192.0.2.1", "error", "nodes on other hosts cannot reach"),  # only looked up
    ],
)
def test_a_loopback_address_is_not_said_to_be_reachable(flags, level, words):
    found_level, text = check(doctor._addresses, f"{flags} --local-addr 127.0.0.1")[0]
    assert (found_level, words in text) == (level, True)


def test_the_secret_is_shown_by_fingerprint_and_must_be_private():
    ((level, text),) = check(doctor._secret, "--nnodes 2")
    assert (level, "fingerprint" in text) == ("ok", True)
    assert secret_file.in_home().read_text()[:8] not in text
    assert check(doctor._secret, "--nnodes 2 --insecure")[0][0] == "warning"
    secret_file.in_home().chmod(0o644)
    for flags, expected in (("--nnodes 2", "error"), ("", "warning")):
        ((level, text),) = check(doctor._secret, flags)
        assert (level, "chmod 600" in text) == (expected, True)


@pytest.mark.parametrize(("host", "shown"), [("gpu1", "scp gpu1:"), ("$(x) -o", "scp NODE:")])
def test_a_job_with_another_secret_is_an_error_with_a_safe_command(tmp_path, host, shown):
    leader = Peer("a", f"{host}:1", "i")
    record = found(leader, Settings(command_digests=ANY_COMMAND), None)
    (tmp_path / "job").write_bytes(Seal("none", b"other").pack(Notice(leader, record, True, True)))
    flags = f"{PAIR} 127.0.0.1:{free_port()} --rdzv-conf discovery_file={tmp_path}/job"
    level, text = check(doctor._store, flags)[-1]
    assert (level, shown in text) == ("error", True)


def test_a_node_listens_only_on_the_address_that_it_advertises(monkeypatch):
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    ips = [e.address for e in entries if e.family == socket.AF_INET and e.address[:4] != "127."]
    need(ips, "a network interface")
    names = {"plain": ips[:1], "debian": ["127.0.1.1"], "mixed": ["127.0.1.1", "fe80::1", ips[0]]}
    monkeypatch.setattr(network, "_resolve", lambda host: names.get(host, [host]))

    def bound(host, for_other_hosts=True):
        network.choose_interface(host, for_other_hosts)
        with network.listen(host, 0) as listener:
            return listener.getsockname()[0]

    assert [bound(host) for host in (ips[0], "plain", "mixed")] == [ips[0]] * 3
    assert bound("debian", for_other_hosts=False) == "127.0.1.1"
    assert bound("debian") in ("::", "0.0.0.0")  # other hosts resolve it to another address
