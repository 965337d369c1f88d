"""etcd as operators run it: with limits, other users, passwords and a config file."""

import asyncio
import contextlib
import json
import ssl
import subprocess
import urllib.error

import pytest

from elasticd.agent.rendezvous.backends import etcd_client, etcd_maintenance
from elasticd.agent.rendezvous.backends.base import BackendError
from elasticd.agent.rendezvous.backends.etcd import EtcdBackend
from elasticd.agent.spec import EtcdSpec
from elasticd.checks import doctor
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from tests.cluster import WAITS, Etcd, Job, b64, make_certificates
from tests.e2e.test_rendezvous_backends import Clients
from tests.harness import free_port, need_program, wait_until

SMALL_QUOTA = ["--quota-backend-bytes=4000000", "--backend-batch-interval=5ms"]
PASSWORDS = ["--bcrypt-cost=4"]
LOGIN = {"user": "root", "password": "right"}


@pytest.fixture
def clients():
    with Clients() as clients:
        yield clients


@pytest.fixture(autouse=True)
def short_history_and_long_timeout(monkeypatch):
    monkeypatch.setattr(etcd_client, "_TIMEOUT_S", 30.0)
    monkeypatch.setattr(etcd_maintenance, "_KEPT_REVISIONS", 5)


def put(etcd, key, value=b""):
    return etcd.call("kv/put", {"key": b64(key), "value": b64(value)})["header"]["revision"]


def fill(etcd):
    with pytest.raises(urllib.error.HTTPError):
        for _ in range(1000):
            put(etcd, b"/other", bytes(100_000))


def doctor_says(endpoint):
    flags = ["--nnodes", "2", "--rdzv-backend", "etcd", "--rdzv-endpoint", endpoint]
    spec = build_config(parse_flags(flags, {}), {}).job
    (result,) = doctor.run_checks(doctor.CheckContext(spec, None), only="store")
    return f"{result.level}: {result.text}; {result.fix}"


async def finish_maintenance(backend):
    await asyncio.gather(*backend.maintenance._tasks)


def write_and_maintain(clients, backend):
    """Makes the backend's first write, and waits for the check that this starts."""
    clients.put(backend, b"state")
    clients(finish_maintenance(backend))


def test_a_job_does_not_fill_an_etcd_of_its_own(clients, tmp_path, monkeypatch):
    monkeypatch.setattr(etcd_maintenance, "_WRITES_PER_CHECK", 5)
    with Etcd(tmp_path, flags=SMALL_QUOTA) as etcd:
        clients.put(clients.etcd(etcd, "an earlier/job"), b"finished")
        backend, version = clients.etcd(etcd), ""
        for _ in range(100):  # more than the quota in all
            version = clients(backend.set_state(bytes(50_000), version))
            clients(finish_maintenance(backend))
        assert clients(clients.etcd(etcd, "an earlier/job").get_state()).value == b"finished"
        assert doctor_says(etcd.endpoints).startswith("ok")


def test_an_etcd_with_room_keeps_the_history_of_deleted_keys(clients, etcd):
    old = {"key": b64(b"/lock"), "revision": put(etcd, b"/lock", b"old")}
    etcd.call("kv/deleterange", {"key": old["key"]})
    for _ in range(10):
        put(etcd, b"/elasticd/other/record")
    write_and_maintain(clients, clients.etcd(etcd))
    assert etcd.call("kv/range", old)["kvs"][0]["value"] == b64(b"old")


def test_a_shared_etcd_keeps_its_history_and_gets_a_warning(clients, tmp_path, monkeypatch):
    warnings, key = [], b"/service/database/leader"
    monkeypatch.setattr(etcd_maintenance.log, "warning", lambda text, *a: warnings.append(text % a))
    monkeypatch.setattr(etcd_maintenance, "_KEYS_PER_PAGE", 1)
    monkeypatch.setattr(etcd_maintenance, "_NEARLY_FULL_RATIO", 0.2)
    with Etcd(tmp_path, flags=SMALL_QUOTA) as etcd:
        old = {"key": b64(key), "revision": put(etcd, key, b"old")}
        assert "warning: etcd has never been compacted" in doctor_says(etcd.endpoints)
        etcd.call("kv/compaction", {"revision": old["revision"]})
        assert doctor_says(etcd.endpoints).startswith("ok")

        for _ in range(20):
            put(etcd, key, bytes(50_000))
        wait_until(lambda: "warning: etcd's database uses" in doctor_says(etcd.endpoints))
        for prefix in ("/elasticd", "/"):
            write_and_maintain(clients, clients.etcd(etcd, key_prefix=prefix))
        assert etcd.call("kv/range", old)["kvs"][0]["value"] == b64(b"old")
    assert ["of its quota of 3.8 MiB" in warning for warning in warnings] == [True, True]


def test_a_user_who_may_read_only_the_prefix_does_not_compact(clients, tmp_path):
    with Etcd(tmp_path, flags=PASSWORDS) as etcd:
        put(etcd, b"/hidden")
        keys = {"permType": "READWRITE", "key": b64(b"/elasticd/"), "range_end": b64(b"/elasticd0")}
        etcd.call("auth/role/add", {"name": "jobs"})
        etcd.call("auth/role/grant", {"name": "jobs", "perm": keys})
        etcd.call("auth/user/add", {"name": "job", "password": "own"})
        etcd.call("auth/user/grant", {"user": "job", "role": "jobs"})
        etcd.require_login(**LOGIN)
        backend = clients.etcd(etcd, user="job", password="own")
        clients.put(backend, b"state")
        assert not clients(backend.maintenance.may_compact())


@pytest.mark.full
def test_workers_outlast_a_full_database_and_the_status_has_the_fix(launcher, tmp_path):
    with Etcd(tmp_path, flags=SMALL_QUOTA) as etcd:
        flags = ["--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints, "--cold"]
        job = Job(launcher, [*flags, "--node-timeout", 2], [launcher.script(WAITS)])
        pids = job.start("a").running()
        fill(etcd)
        job.start("spare")  # admitting it needs a write
        assert "etcdctl alarm disarm" in job["a"].nth("trouble", 1)["reason"]
        assert "etcdctl alarm disarm" in job["a"].status()["job"]["reason"]
        assert "error: etcd's database is full" in doctor_says(etcd.endpoints)

        status = etcd.call("maintenance/status", {})["header"]
        etcd.call("kv/compaction", {"revision": status["revision"], "physical": True})
        etcd.call("maintenance/defragment", {})
        alarm = {"action": "DEACTIVATE", "memberID": status["member_id"], "alarm": "NOSPACE"}
        etcd.call("maintenance/alarm", alarm)
        job.reaches("a", spare="spare")
        assert job["a"].running() == pids
        launcher.touch("finish")
        job["a"].wait()
        assert not [e for e in job["a"].events("trouble") if "does not answer" in e["reason"]]


def test_a_value_that_is_too_large_names_the_limit(clients, etcd):
    for size in (1_700_000, 3_000_000):  # above etcd's limit, and above that of its gRPC layer
        with pytest.raises(BackendError, match="--max-request-bytes") as refusal:
            clients(clients.etcd(etcd).set_state(bytes(size), ""))
        assert refusal.value.is_permanent


def test_a_large_event_ends_a_watch_without_failing_it(clients, etcd):
    client = clients.open(lambda: etcd_client.EtcdClient([("127.0.0.1", *etcd.ports)], EtcdSpec()))
    request = {"key": b64(b"key"), "start_revision": put(etcd, b"key", bytes(1_000_000))}
    assert clients(client.watch(request, timeout_s=1000))


def test_the_nested_error_of_a_stream_is_shown_as_its_message(clients, tmp_path):
    with Etcd(tmp_path, members=2, flags=["--election-timeout=500"]) as etcd:
        endpoints = [("127.0.0.1", etcd.ports[0])]
        client = clients.open(lambda: etcd_client.EtcdClient(endpoints, EtcdSpec()))
        etcd.kill(1)

        def failure():
            with pytest.raises(BackendError) as error:
                clients(client.call("lease/keepalive", {"ID": "1"}))
            return "no leader" in str(error.value) and str(error.value)

        wait_until(lambda: "leader" not in etcd.call("maintenance/status", {}))
        assert wait_until(failure).endswith("(etcdserver: no leader)")


def test_a_slow_login_is_awaited_and_shared(clients, tmp_path, monkeypatch):
    """A proxy in front of etcd holds each login back for longer than other calls may take."""
    monkeypatch.setattr(etcd_client, "_TIMEOUT_S", 1.0)
    logins = []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if b"/auth/authenticate" in data:
                    logins.append(data)
                    await asyncio.sleep(1.5)
                writer.write(data)

    async def forward(reader, writer):
        etcd_reader, etcd_writer = await asyncio.open_connection("127.0.0.1", *etcd.ports)
        await asyncio.gather(copy(reader, etcd_writer), copy(etcd_reader, writer))

    async def read_twice():
        logins.clear()
        async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
            backend = EtcdBackend([proxy.sockets[0].getsockname()], "job", EtcdSpec(**LOGIN), 2)
            reads = backend.get_state(), backend.get_state()
            results = await asyncio.gather(*reads, return_exceptions=True)
            await backend.close()
        # On a busy machine, one of the other calls may time out.
        return not any(isinstance(result, BackendError) for result in results) and results

    with Etcd(tmp_path, flags=PASSWORDS) as etcd:
        etcd.require_login(**LOGIN)
        states = wait_until(lambda: asyncio.run(read_twice()))
    assert [state.value for state in states] == [None, None]
    assert len(logins) == 1


def test_with_passwords_a_client_certificate_must_have_no_common_name(clients, tmp_path):
    ca, server, named, unnamed = make_certificates(tmp_path, "/CN=etcd", "/CN=root", "/O=team")
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(*unnamed)
    flags = [f"--cert-file={server[0]}", f"--key-file={server[1]}", f"--trusted-ca-file={ca}"]

    def connect(files, **login):
        tls = {"tls": True, "ca_cert": ca, "ssl_cert": files[0], "ssl_cert_key": files[1]}
        return clients.etcd(etcd, **tls, **login)

    with Etcd(tmp_path, flags=[*flags, "--client-cert-auth", *PASSWORDS], tls=context) as etcd:
        etcd.require_login(**LOGIN)
        with pytest.raises(BackendError, match="certificate that has no common name") as refusal:
            clients(connect(named).get_state())
        assert refusal.value.is_permanent
        assert clients(connect(unnamed, **LOGIN).set_state(b"state", ""))


def test_a_gateway_that_is_off_is_named(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    config = {"data-dir": str(tmp_path / "data"), "enable-grpc-gateway": False}
    config |= dict.fromkeys(["listen-client-urls", "advertise-client-urls"], f"http://{address}")
    config["listen-peer-urls"] = f"http://127.0.0.1:{free_port()}"
    (tmp_path / "etcd.yaml").write_text(json.dumps(config))
    argv = [need_program("etcd"), "--config-file", tmp_path / "etcd.yaml"]
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(argv, stderr=subprocess.DEVNULL)).kill)
        message = wait_until(lambda: "404" in (text := doctor_says(address)) and text)
    assert "`enable-grpc-gateway: true`" in message
