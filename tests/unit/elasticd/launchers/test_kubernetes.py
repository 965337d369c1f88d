"""The Kubernetes settings, and the launcher's decisions that need no API server."""

import asyncio
import signal

import pytest

from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, MachineRecord, Peer, create_run
from elasticd.agent.core.model.faults import Quarantine
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.kubernetes.pod import PodIdentity
from elasticd.agent.kubernetes.service_account import find_service_account
from elasticd.agent.view import AgentView
from elasticd.config import toml_file
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.errors import UsageError
from elasticd.launchers.detect import detect_launcher
from elasticd.launchers.kubernetes.events import PodEventRecorder
from elasticd.launchers.kubernetes.node_label import NodeLabeler

BACKEND = "--nnodes 2 --rdzv-backend kubernetes"
ME = Peer("a", "10.0.0.1:1", "first", failure_domain="machine-a")


@pytest.fixture
def env(tmp_path):
    (tmp_path / "token").write_text("not.a.token")
    (tmp_path / "namespace").write_text("team\n")
    return {"KUBERNETES_SERVICE_HOST": "::1", "ELASTICD_SERVICE_ACCOUNT_DIR": str(tmp_path)}


def rendezvous(flags, env):
    settings = detect_launcher(env).with_defaults(parse_flags(flags.split(), env))
    return build_config(settings, env).job.rendezvous


class Tasks(list):
    """Counts the background work that was asked for, and runs none of it."""

    def spawn(self, work):
        self.append(work.close())


def view_of(*members, **fields):
    cluster = replace(create_run(ME, JobSettings((2, 4)), None), members=members, **fields)
    return AgentView(me=ME, settings=cluster.settings, cluster_state=cluster)


def incident(cause, node, action):
    details = {"cause": cause, "node": node, "action": action, "evidence": "summary\nprivate"}
    return LogEvent(0, "incident", 1, details)


def test_the_backend_needs_only_what_a_pod_has(env, tmp_path):
    env |= {"POD_IP": "fd00::7", "PET_RDZV_ENDPOINT": "worker-0:23456"}
    (tmp_path / "job.toml").write_text('[rendezvous]\nbackend = "kubernetes"\nnnodes = "2:3"')
    from_file = toml_file.load(tmp_path / "job.toml", env).job.rendezvous
    for spec in (rendezvous(BACKEND, env), from_file):
        assert (spec.endpoints, spec.kubernetes.namespace) == ((("::1", 443),), "team")
        assert spec.local_addr == "fd00::7"
    assert rendezvous(f"{BACKEND} --local-addr 10.0.0.9", env).local_addr == "10.0.0.9"
    assert rendezvous("--nnodes 2 --rdzv-backend c10d", env).local_addr is None


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (BACKEND, {"KUBERNETES_SERVICE_HOST": ""}, "run elasticd in a pod"),
        (BACKEND, {"KUBERNETES_SERVICE_PORT": "tcp://a"}, "must be a port"),
        (BACKEND, {"ELASTICD_SERVICE_ACCOUNT_DIR": "/nowhere"}, "automountServiceAccountToken"),
        (f"{BACKEND} --rdzv-endpoint etcd", {}, "remove --rdzv-endpoint"),
        ("--label-bad-node", {}, "set the variable NODE_NAME"),
        ("--label-bad-node", {"ELASTICD_SERVICE_ACCOUNT_DIR": "/nowhere"}, "needs the API server"),
    ],
)
def test_a_missing_part_is_named_with_its_fix(env, flags, variables, words):
    with pytest.raises(UsageError, match=words):
        rendezvous(flags, env | variables)


def test_a_pod_without_a_token_is_a_plain_host(env):
    env |= {"ELASTICD_SERVICE_ACCOUNT_DIR": "/nowhere", "POD_NAME": "notebook"}
    spec = rendezvous("", env)
    assert (spec.is_standalone, spec.failure_domain) == (True, None)
    assert asyncio.run(detect_launcher(env).time_left_s(signal.SIGTERM)) is None


def test_a_loss_is_recorded_on_the_lost_pod_and_not_on_its_replacement(env):
    def member(pod):
        return ClusterMember(Peer("b", "10.0.0.2:1", pod, platform_id=f"{pod}/uid"))

    recorder = PodEventRecorder(find_service_account(env), PodIdentity("own"), Tasks())
    recorder.on_event(LogEvent(0, "generation", 1, {}), view_of(member("old")))
    replaced = view_of(member("new"))
    for cause, node in (("node_lost", "b"), ("crash", "b"), ("hang", None)):
        recorder.on_event(incident(cause, node, "restart"), replaced)
    pods = [event["involvedObject"]["name"] for event in recorder._pending]
    assert pods == ["old", "new", "own"]
    assert not any("private" in event["message"] for event in recorder._pending)
    for _ in range(1000):
        recorder.on_event(incident("hang", None, "restart"), replaced)
    assert len(recorder._pending) == 256


@pytest.mark.parametrize(
    ("quarantine", "event", "other_machines", "is_labelled"),
    [
        (Quarantine("Xid 79", "GPU-0"), incident("gpu_fault", "a", "quarantine"), 2, True),
        (Quarantine("Xid 79", "GPU-0"), incident("gpu_fault", "a", "quarantine"), 3, False),
        (Quarantine("Xid 79", "GPU-0"), incident("gpu_fault", "b", "quarantine"), 0, False),
        (Quarantine("Xid 79", "GPU-0"), LogEvent(0, "quarantined", 1, {"node": "a"}), 0, False),
        (Quarantine("slow", "GPU-0", True), incident("gpu_fault", "a", "quarantine"), 0, False),
        (Quarantine("the self-test"), incident("node_fault", "a", "quarantine"), 0, False),
    ],
    ids=["own fault", "too many", "another pod's", "inherited", "soft", "never started"],
)
def test_only_a_pods_own_hardware_fault_labels_its_node(
    env, quarantine, event, other_machines, is_labelled
):
    machines = tuple(MachineRecord(f"other-{n}", Quarantine("")) for n in range(other_machines))
    view = view_of(ClusterMember(ME, quarantine=quarantine), machines=machines)
    labeler = NodeLabeler(find_service_account(env), "machine-a", None, tasks := Tasks())
    for _ in range(2):
        labeler.on_event(event, view)
    assert len(tasks) == is_labelled
