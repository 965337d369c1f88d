"""The contract that every rendezvous backend must meet, and the specifics of each backend."""

import asyncio
import contextlib
import json
import signal
import socket
import ssl
import time

import pytest
from torch.distributed import TCPStore

from elasticd.agent import net
from elasticd.agent.core.model import replace
from elasticd.agent.kubernetes import client as kubernetes_client
from elasticd.agent.kubernetes.service_account import find_service_account
from elasticd.agent.rendezvous.backends.base import BackendError, MemoryBackend, VersionedValue
from elasticd.agent.rendezvous.backends.c10d import C10dBackend
from elasticd.agent.rendezvous.backends.etcd import EtcdBackend
from elasticd.agent.rendezvous.backends.file import FileBackend
from elasticd.agent.rendezvous.backends.kubernetes import KubernetesBackend, object_name
from elasticd.agent.spec import EtcdSpec
from elasticd.agent.transport.codec import MAX_MESSAGE_BYTES, MalformedError, MessageSigner
from tests.cluster import Etcd, b64, make_certificates
from tests.harness import PATIENCE_S, free_port, need_program, run, wait_until
from tests.kubernetes import ControlPlane
from tests.kubernetes.accounts import Account, count_requests, empty_objects, rendezvous_rules, rule


class Clients(contextlib.AbstractContextManager):
    """Lets a synchronous test call backends."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._backends = []

    def __call__(self, awaitable):
        return self._loop.run_until_complete(asyncio.wait_for(awaitable, PATIENCE_S))

    def open(self, make):
        async def opened():
            return make()

        self._backends.append(self(opened()))
        return self._backends[-1]

    def etcd(self, etcd, job="job", **spec):
        endpoints = [net.split_address(address) for address in etcd.endpoints.split(",")]
        return self.open(lambda: EtcdBackend(endpoints, job, EtcdSpec(**spec), node_timeout_s=2))

    def kubernetes(self, env, job="job"):
        return self.open(
            lambda: KubernetesBackend(find_service_account(env), job, node_timeout_s=2)
        )

    def put(self, backend, value):
        """Writes a value as the agent does: after a failure, reads the version and tries again."""

        def written():
            with contextlib.suppress(BackendError):
                return self(backend.set_state(value, self(backend.get_state()).version))

        return wait_until(written, "a write")

    def __exit__(self, *_):
        for backend in self._backends:
            self(backend.close())
        self._loop.close()


@pytest.fixture
def call():
    with Clients() as clients:
        yield clients


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture(scope="module")
def creator(plane):
    """The variables of a pod that may create its own objects."""
    return Account(plane, rendezvous_rules()).environment()


def chart_account(plane, job):
    """Returns an account that has rights only to a job's objects, which exist and are empty."""
    name = object_name(job)
    return Account(plane, rendezvous_rules(name), empty_objects(name))


# The discovery file is only a hint for new nodes, so its compare-and-set need not be atomic.
ATOMIC_BACKENDS = ["memory", "c10d", "etcd", pytest.param("kubernetes", marks=pytest.mark.full)]


@pytest.fixture(params=[*ATOMIC_BACKENDS, "file"])
def connect(request, call, tmp_path):
    """Returns a function that opens a new client for a job."""
    if request.param == "etcd":
        etcd = request.getfixturevalue("shared_etcd")
        return lambda job="job": call.etcd(etcd, f"{tmp_path}{job}")
    if request.param == "kubernetes":
        env = request.getfixturevalue("creator")
        return lambda job="job": call.kubernetes(env, f"{tmp_path}{job}")
    if request.param == "c10d":
        server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return lambda job="job": call.open(lambda: C10dBackend(("127.0.0.1", server.port), job))
    if request.param == "file":
        return lambda job="job": FileBackend(tmp_path / "new directory" / job)
    backends = {}
    return lambda job="job": backends.setdefault(job, MemoryBackend())


def test_a_write_needs_the_version_that_was_read(call, connect):
    one, other = connect(), connect()
    assert (call(one.get_state()).value, call(other.get_state()).version) == (None, "")
    first = call(one.set_state(b"\0first\xff", ""))
    assert call(other.set_state(b"late", "")) is None
    stored = call(other.get_state())
    assert (stored.value, stored.version) == (b"\0first\xff", first)
    assert call(other.set_state(b"second", first)) not in (None, first)
    assert call(one.set_state(b"stale", first)) is None
    assert call(one.get_state()).value == b"second"


def test_jobs_do_not_see_each_other(call, connect):
    call.put(connect("job"), b"mine")
    assert [call(connect(job).get_state()).value for job in ("jo", "job2", "job ü")] == [None] * 3


def test_a_wait_ends_after_a_change(call, connect):
    watcher = connect()
    call(watcher.get_state())
    call.put(connect(), bytes(600_000))
    call(watcher.wait_for_change())
    assert call(watcher.get_state()).value == bytes(600_000)


@pytest.mark.parametrize("connect", ATOMIC_BACKENDS, indirect=True)
def test_racing_writers_lose_no_update(call, connect):
    async def count(name, backend):
        for _ in range(10):
            version = None
            while version is None:
                stored = await backend.get_state()
                version = await backend.set_state((stored.value or b"") + name, stored.version)

    async def race(backends):
        await asyncio.gather(*(count(name, backend) for name, backend in backends.items()))

    call(race({name: connect() for name in (b"a", b"b", b"c")}))
    assert bytes(sorted(call(connect().get_state()).value)) == b"a" * 10 + b"b" * 10 + b"c" * 10


def test_an_oversized_c10d_value_is_not_read_and_can_be_replaced(call):
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    server.set("elasticd/job", bytes(MAX_MESSAGE_BYTES + 1))
    server.wait(["elasticd/job"])
    backend = call.open(lambda: C10dBackend(("127.0.0.1", server.port), "job"))
    value = call(backend.get_state()).value
    assert len(value) < 100
    with pytest.raises(MalformedError):
        MessageSigner("job", b"").decode_signed(value)
    call.put(backend, b"replaced")
    assert server.get("elasticd/job") == b"replaced"


def test_a_slow_c10d_store_is_not_reconnected(call):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        backend = call.open(lambda: C10dBackend(silent.getsockname(), "job"))
        for _ in range(2):
            with pytest.raises(BackendError, match="no answer") as info:
                call(backend.get_state())
            assert not info.value.is_refused
        silent.setblocking(False)
        with silent.accept()[0], pytest.raises(BlockingIOError):
            silent.accept()


def test_an_unreachable_backend_is_named(call):
    endpoint = ("::1", free_port())
    for make in (
        lambda: C10dBackend(endpoint, "job"),
        lambda: EtcdBackend([endpoint], "job", EtcdSpec(), 5),
    ):
        with pytest.raises(
            BackendError, match=rf"\[::1\]:{endpoint[1]} \(Connection refused\)"
        ) as info:
            call(call.open(make).get_state())
        assert info.value.is_refused


def test_a_watch_from_a_compacted_revision_misses_nothing(call, shared_etcd):
    watcher, writer = call.etcd(shared_etcd, "compacted"), call.etcd(shared_etcd, "compacted")
    call(watcher.get_state())
    revision = [call.put(writer, value) for value in (b"1", b"2", b"3")][-1]
    shared_etcd.call("kv/compaction", {"revision": revision, "physical": True})
    call(watcher.wait_for_change())
    assert call(watcher.get_state()).value == b"3"


def test_an_expired_lease_is_replaced(call, shared_etcd):
    leader, other = call.etcd(shared_etcd, "lease"), call.etcd(shared_etcd, "lease")
    for _ in range(2):
        call(leader.renew_lease("me"))
        assert call(other.get_state()).lease_holder == "me"
        wait_until(lambda: call(other.get_state()).lease_holder == "", "the lease's end")


def test_a_frozen_member_and_a_killed_leader_are_passed_over(call, tmp_path):
    with Etcd(tmp_path, members=3) as etcd:
        backend = call.etcd(etcd)
        etcd.processes[0].send_signal(signal.SIGSTOP)
        call.put(backend, b"one")
        etcd.processes[0].send_signal(signal.SIGCONT)
        wait_until(etcd.is_up)
        etcd.kill(etcd.leader())
        call.put(backend, b"two")
        assert call(backend.get_state()).value == b"two"


def test_a_password_outlives_its_token(call, tmp_path):
    with Etcd(tmp_path, flags=["--bcrypt-cost=4"]) as etcd:
        call.put(early := call.etcd(etcd, user="root", password="right"), b"before")
        etcd.require_login("root", "right")
        assert call(early.get_state()).value == b"before"
        for login in ({}, {"user": "root", "password": "wrong"}):
            with pytest.raises(BackendError, match="see user and password_file") as refusal:
                call(call.etcd(etcd, **login).get_state())
            assert refusal.value.is_permanent
        etcd.kill(0)  # etcd keeps its tokens only in memory
        etcd.start(0)
        call.put(early, b"after")


def test_tls_with_client_certificates(call, tmp_path):
    ca, server, client = make_certificates(tmp_path, "/CN=server", "/CN=client")
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(*client)
    flags = [f"--cert-file={server[0]}", f"--key-file={server[1]}", f"--trusted-ca-file={ca}"]
    good = EtcdSpec(tls=True, ca_cert=ca, ssl_cert=client[0], ssl_cert_key=client[1])
    with Etcd(tmp_path, flags=[*flags, "--client-cert-auth"], tls=context) as etcd:
        call.put(call.etcd(etcd, **vars(good)), b"value")
        assert b64(b"value") in json.dumps(
            etcd.call("kv/range", {"key": b64(b"/elasticd/job/record")})
        )
        for fault, message in (({"ca_cert": None}, "ca_cert"), ({"ssl_cert": None}, "ssl_cert")):
            with pytest.raises(BackendError, match=message):
                call(call.etcd(etcd, **vars(replace(good, **fault))).get_state())


@pytest.mark.full
def test_a_charts_empty_objects_are_used_and_survive_its_upgrade(call, plane, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: job, version: 0.1.0}")
    for empty in empty_objects("elasticd-chart"):
        empty["metadata"]["labels"] = {"revision": "{{ .Release.Revision }}"}
        (tmp_path / "templates" / f"{empty['kind']}.yaml").write_text(json.dumps(empty))
    plane.helm("install", "chart", tmp_path)
    env = Account(plane, rendezvous_rules("elasticd-chart")).environment()
    leader, other = call.kubernetes(env, "chart"), call.kubernetes(env, "chart")
    assert call(other.get_state()) == VersionedValue(None, "")
    assert call(leader.find_missing_rights()) == []
    assert call(leader.set_state(b"first", ""))
    assert call(other.set_state(b"late", "")) is None
    call(leader.renew_lease("me"))
    plane.helm("upgrade", "chart", tmp_path)
    stored = call(other.get_state())
    assert (stored.value, stored.lease_holder) == (b"first", "me")
    call.put(leader, b"second")
    assert plane.get("configmap", "elasticd-chart")["metadata"]["labels"]["revision"] == "2"


@pytest.mark.full
def test_any_job_id_gives_a_valid_name_of_its_own(call, creator):
    ids = ["my.job-1", "My_Job", "my-job", "my_job", "a" * 300, "a" * 301, "x.", "..", "\udcff", ""]
    for job in ids:
        assert call(call.kubernetes(creator, job).set_state(b"value", ""))
    assert object_name("my.job-1") == "elasticd-my.job-1"


@pytest.mark.full
def test_a_kubernetes_lease_expires_by_the_observers_clock(call, plane, creator):
    leader, other = call.kubernetes(creator, "lease"), call.kubernetes(creator, "lease")
    call(leader.renew_lease("me"))
    for year in (1999, 2999):  # the holder's wall clock is far off
        renewal = json.dumps({"spec": {"renewTime": f"{year}-01-01T00:00:00.000000Z"}})
        plane.kubectl("patch", "lease/elasticd-lease", "--type=merge", "--patch", renewal)
        seen_at = time.monotonic()
        while call(other.get_state()).lease_holder == "me":
            call(other.wait_for_change())
        assert time.monotonic() - seen_at >= 2


@pytest.mark.full
def test_the_leader_does_not_read_back_its_own_writes(call, plane, creator):
    leader, other = call.kubernetes(creator, "quiet"), call.kubernetes(creator, "quiet")
    version = call.put(leader, b"first")
    lists_before = count_requests(plane, "configmaps")["LIST"]
    call(leader.get_state())

    async def write_while_watching(version):
        watch = asyncio.ensure_future(leader.wait_for_change())
        for size in (1, 2, 1 << 20):  # the last is the most that a ConfigMap holds
            version = await leader.set_state(bytes(size), version)
        assert not (await asyncio.wait([watch], timeout=0.5))[0]
        await other.set_state(b"another leader's", version)
        await watch

    call(write_while_watching(version))
    assert count_requests(plane, "configmaps")["LIST"] == lists_before + 1
    with pytest.raises(BackendError, match="can hold 1048576") as info:
        call(leader.set_state(bytes((1 << 20) + 1), ""))
    assert info.value.is_permanent


@pytest.mark.full
def test_a_missing_right_is_named_and_becomes_permanent(call, plane, monkeypatch):
    monkeypatch.setattr(kubernetes_client, "DENIAL_GRACE_S", 0.5)
    rules = [rule("configmaps", "list"), rule("leases", "get", "patch")]
    backend = call.kubernetes(
        Account(plane, rules, empty_objects("elasticd-x")[:1]).environment(), "x"
    )
    needed = r"resources: \[configmaps\], resourceNames: \[elasticd-x\], verbs: \[patch\]"
    verdicts = []
    while True not in verdicts:
        with pytest.raises(BackendError, match=needed) as info:
            call(backend.set_state(b"value", ""))
        verdicts.append(info.value.is_permanent)
    assert verdicts[0] is False and len(verdicts) <= 3
    missing = call(backend.find_missing_rights())
    assert [fix.rpartition("verbs: ")[2] for fix in missing] == [
        "[watch]}",
        "[patch]}",
        "[create]}",
    ]


@pytest.mark.full
def test_a_new_token_and_a_new_ca_are_read_again(call, plane):
    account = chart_account(plane, "token")
    env = account.environment()
    files = find_service_account(env).account_dir
    backend = call.kubernetes(env, "token")
    other_ca = ["req", "-x509", "-key", plane.directory / "signing.key", "-subj", "/CN=other"]
    (files / "ca.crt").write_text(run(need_program("openssl"), *other_ca).stdout)
    with pytest.raises(BackendError, match=r"ca\.crt does not verify its certificate"):
        call(backend.get_state())
    (files / "ca.crt").write_text(plane.ca_file.read_text())
    call.put(backend, b"first")
    (files / "token").write_text("expired")
    with pytest.raises(BackendError, match=r"401 .* service account"):
        call(backend.get_state())
    (files / "token").write_text(plane.token(account.name))
    assert call(backend.get_state()).value == b"first"


@pytest.mark.full
def test_an_outage_expires_no_lease_and_a_watch_from_before_it_misses_nothing(call, plane):
    env = chart_account(plane, "outage").environment()
    leader, other = call.kubernetes(env, "outage"), call.kubernetes(env, "outage")
    call(leader.renew_lease("me"))
    assert call(other.get_state()).lease_holder == "me"
    expired_at = time.monotonic() + 2
    call.put(leader, b"unseen")
    plane.kill_api_server()
    with pytest.raises(BackendError, match=rf"{plane.port} \(") as info:
        call(other.get_state())
    assert not info.value.is_permanent
    plane.start_api_server()
    wait_until(lambda: time.monotonic() > expired_at)
    call(other.wait_for_change())  # the new server answers 410 for a version from before its start
    stored = call(other.get_state())
    assert (stored.value, stored.lease_holder) == (b"unseen", "me")
