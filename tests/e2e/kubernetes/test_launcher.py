"""Agents with the files and variables of a pod, against a real API server. No kubelet runs."""

import asyncio
import os
import signal

import pytest

from elasticd.checks import doctor
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.launchers.detect import detect_launcher
from tests.cluster import WAITS, Job, kill_worker, ranks
from tests.hardware import Hardware
from tests.harness import PATIENCE_S, wait_until
from tests.kubernetes import ControlPlane
from tests.kubernetes.accounts import Account, count_requests, empty_objects, rendezvous_rules, rule

pytestmark = pytest.mark.full

LABEL = "elasticd/quarantined"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        machines = [{"metadata": {"name": f"machine-{name}"}} for name in "abc"]
        plane.create(*({"apiVersion": "v1", "kind": "Node", **machine} for machine in machines))
        yield plane


class PodJob(Job):
    """A job with the least rights. Its node `a` is the pod `ID-a`, on `machine-a`."""

    def __init__(self, launcher, plane, job_id, flags, rules=()):
        name = f"elasticd-{job_id}"
        rules = [*rendezvous_rules(name), rule("events", "create"), *rules]
        self._account, self._id = Account(plane, rules, empty_objects(name)), job_id
        rendezvous = ["--rdzv-backend", "kubernetes", "--rdzv-id", job_id, "--max-restarts", 9]
        super().__init__(launcher, [*rendezvous, *flags], [launcher.script(WAITS)])

    def start(self, name, *flags, env=None, pod=None, **options):
        pod_env = self._account.pod(f"{self._id}-{pod or name}", f"machine-{name}")
        return super().start(name, *flags, env=pod_env | (env or {}), **options)


def events_of(plane, pod):
    """Selects a pod's events as `kubectl describe pod` does."""
    uid = plane.get("pod", pod)["metadata"]["uid"]
    found = plane.get("events", f"--field-selector=involvedObject.uid={uid}")
    return (
        sorted(found["items"], key=lambda e: int(e["metadata"]["resourceVersion"])) if found else []
    )


def reasons_of(plane, pod):
    return [event["reason"] for event in events_of(plane, pod)]


def count_denials(plane):
    lines = plane.kubectl("get", "--raw=/metrics").splitlines()
    return [line for line in lines if line.startswith('authorization_attempts_total{result="no')]


def test_a_job_outlives_the_api_server_and_then_its_leader(launcher, plane):
    job = PodJob(launcher, plane, "outage", ["--nnodes", "2:3", "--node-timeout", 2])
    job.start_in_order("abc")
    before = job.reaches("b", a="active", b="active", c="active")
    generation = before["job"]["generation"]

    def count_renewals():
        return count_requests(plane, "leases").get("PATCH", 0)

    plane.kill_api_server()
    job["a"].nth("trouble", 1)  # this takes four node timeouts
    plane.start_api_server()
    wait_until(lambda: count_renewals() >= 3, "renewals of the lease")
    after = job.reaches("b", a="active", b="active", c="active")
    assert (after["job"]["leader"], after["job"]["generation"]) == ("a", generation)
    assert [agent.events("incident") for agent in job.nodes.values()] == [[]] * 3

    with job.frozen("a"):  # unlike a process that has exited, a lost machine refuses nothing
        assert set(ranks(job.reaches("b", after=generation, a="lost"))) == {"b", "c"}
        job.kill("a")
    wait_until(lambda: reasons_of(plane, "outage-a"), "the event")
    launcher.touch("finish")
    for name in "bc":
        job[name].wait()
    assert [reasons_of(plane, f"outage-{name}") for name in "abc"] == [["NodeLost"], [], []]


def test_each_event_is_recorded_once_on_the_pod_at_fault(launcher, plane):
    job = PodJob(launcher, plane, "events", ["--nnodes", 2, "--max-restarts", 1])
    job.start_in_order("ab")
    generation = kill_worker(job["b"])
    job.reaches("a", after=generation, b="active")
    job["a"].ctl("quarantine", "b", "--force", "--reason", "é" * 900)
    job["a"].ctl("release", "b")
    job.reaches("b", after=generation + 1, b="active")
    kill_worker(job["b"])
    for name in "ab":
        job[name].wait(1)
    assert reasons_of(plane, "events-a") == []
    events = events_of(plane, "events-b")
    assert [(event["reason"], event["type"]) for event in events] == [
        ("Crash", "Warning"),
        ("Quarantined", "Warning"),
        ("Released", "Normal"),
        ("Crash", "Warning"),
        ("JobFailed", "Warning"),
    ]
    assert 1000 < len(events[1]["message"].encode()) <= 1024
    assert "SIGKILL" in plane.kubectl("describe", "pod", "events-b")


def test_a_pod_with_a_broken_gpu_labels_its_node_and_leaves(launcher, plane, tmp_path):
    flags = ["--nnodes", "1:2", "--label-bad-node"]
    job = PodJob(launcher, plane, "label", flags, [rule("nodes", "patch")])
    hardware = Hardware(tmp_path, "b")
    job.start_in_order("a")
    job.start("b", *hardware.flags, env=hardware.env)
    generation = job.reaches("a", a="active", b="active")["job"]["generation"]
    job["a"].ctl("quarantine", "a", "--force")  # an operator's quarantine is no hardware fault
    job["a"].ctl("release", "a")
    job.reaches("a", after=generation, a="active", b="active")
    hardware.xid(0, 79)
    assert f"kubectl label node machine-b {LABEL}-" in job["b"].wait(75).stderr
    metadata = plane.get("node", "machine-b")["metadata"]
    assert metadata["labels"] == {LABEL: "true"}
    assert "Xid 79" in metadata["annotations"]["elasticd/quarantine-reason"]
    assert "labels" not in plane.get("node", "machine-a")["metadata"]
    launcher.touch("finish")
    job["a"].wait()
    assert reasons_of(plane, "label-b") == ["GpuFault"]


def test_a_pod_without_rights_is_refused_nothing_and_is_quiet(launcher, plane):
    env = Account(plane).pod("notebook", "machine-c")
    denials = count_denials(plane)
    reviews = count_requests(plane, "selfsubjectaccessreviews").get("POST", 0)
    agent = launcher.start("--max-restarts", 1, launcher.script(WAITS), env=env)
    kill_worker(agent)
    agent.running(2)
    agent.process.terminate()
    assert "ubernetes" not in agent.wait(75).stderr.replace(str(launcher.folder), "")
    assert (count_denials(plane), events_of(plane, "notebook")) == (denials, [])
    assert count_requests(plane, "selfsubjectaccessreviews")["POST"] > reviews


@pytest.fixture
def patient_launcher(monkeypatch):
    monkeypatch.setattr("elasticd.launchers.kubernetes.launcher._READ_TIMEOUT_S", PATIENCE_S)


def test_the_time_left_is_the_pods_own_grace_period(plane, patient_launcher, monkeypatch):
    def time_left_s(env, signal_number=signal.SIGTERM):
        return asyncio.run(detect_launcher(env).time_left_s(signal_number))

    spec = {"terminationGracePeriodSeconds": 600}
    env = Account(plane, [rule("pods", "get")]).pod("reader", "machine-c", **spec)
    monkeypatch.setattr(os, "getppid", lambda: 1)
    monkeypatch.setattr(os, "getsid", lambda pid: 77)
    assert time_left_s(env) is None  # a background job in a notebook's pod
    monkeypatch.setattr(os, "getsid", lambda pid: 1)
    assert (time_left_s(env), time_left_s(env, signal.SIGUSR1)) == (600, None)
    assert time_left_s(Account(plane).pod("blind", "machine-c", **spec)) is None
    plane.kubectl("delete", "pod", "reader", "--grace-period=45", "--wait=false")
    assert time_left_s(env) == 45


def test_the_failure_domain_is_the_pods_node(plane, patient_launcher):
    def failure_domain(env, *flags):
        return detect_launcher(env).with_defaults(parse_flags(flags, env)).failure_domain

    account = Account(plane, [rule("pods", "get")])
    env = account.pod("placed", "machine-c")
    assert failure_domain(env) == "machine-c"
    assert failure_domain(env | {"NODE_NAME": "named"}) == "named"
    assert failure_domain(env, "--failure-domain", "rack") == "rack"
    env = account.environment() | {"POD_NAME": "placed"}  # a token that does not name the node
    assert failure_domain(env, "--rdzv-backend", "kubernetes") == "machine-c"
    assert failure_domain(env, "--rdzv-backend", "c10d") is None


def test_doctor_names_each_missing_right(plane):
    def check(rules, job_id):
        env = Account(plane, rules, empty_objects(f"elasticd-{job_id}")).environment()
        flags = ["--nnodes", "2", "--rdzv-backend", "kubernetes", "--rdzv-id", job_id]
        spec = build_config(parse_flags(flags, env), env).job
        (result,) = doctor.run_checks(doctor.CheckContext(spec, None), only="store")
        return result

    assert check(rendezvous_rules("elasticd-good"), "good").level == "ok"
    assert "resourceNames: [elasticd-none], verbs: [list]" in check([], "none").text
    result = check([rule("configmaps", "list", "watch", "patch"), rule("leases", "get")], "some")
    assert (result.level, result.fix.count("verbs:")) == ("error", 1)
    assert "resources: [leases], resourceNames: [elasticd-some], verbs: [patch]" in result.fix
