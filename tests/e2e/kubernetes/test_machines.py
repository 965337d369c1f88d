"""Quarantines and `elasticctl` in real pods, on two machines."""

import pytest

from tests.kubernetes.image import IMAGE

pytestmark = pytest.mark.full
SLEEP = ["--max-restarts=9", "--no-python", "sleep", "600"]


def test_a_replacement_pod_is_refused_only_on_the_quarantined_machine(cluster, namespace):
    def wait_for(state, machine):
        def has_state(status):
            nodes = {node["name"]: (node["state"], node["machine"]) for node in status["nodes"]}
            return nodes.get("job-1") == (state, machine)

        return namespace.status("job-0", has_state)

    def replace_pod(avoiding):
        cluster.kubectl("cordon", avoiding)
        old = namespace.running_pod("job-1")["metadata"]["name"]
        namespace.kubectl("delete", "pod", old)
        namespace.status("job-1", lambda status: "job-1" in str(status["nodes"]))
        cluster.kubectl("uncordon", avoiding)

    namespace.install("job", args=SLEEP, minPods=1, maxPods=2)
    bad = namespace.running_pod("job-1")["spec"]["nodeName"]
    (good,) = {"machine-a", "machine-b"} - {bad}
    wait_for("active", bad)
    elasticctl = ["exec", namespace.running_pod("job-0")["metadata"]["name"], "--", "elasticctl"]
    namespace.kubectl(*elasticctl, "quarantine", "job-1", "--force", "--reason=fans")

    replace_pod(avoiding=good)
    wait_for("quarantined", bad)
    replace_pod(avoiding=bad)
    assert [m["name"] for m in wait_for("active", good)["quarantined_machines"]] == [bad]
    assert f"{bad} is quarantined: fans" in namespace.kubectl(*elasticctl, "status")
    assert namespace.kubectl(*elasticctl, "release", bad) == f"machine {bad} is released\n"


def test_elasticctl_needs_no_flags_in_a_pod_with_no_home_and_a_read_only_root(namespace):
    security = {
        "runAsUser": 12345,  # has no entry in /etc/passwd
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    flags_by_pod = {"default": [], "chosen": ["--state-dir=/scratch/state"]}
    for name, flags in flags_by_pod.items():
        container = {
            "name": "elasticd",
            "image": IMAGE,
            "args": ["run", *flags, *SLEEP],
            "securityContext": security,
            "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        }
        volumes = [{"name": "scratch", "emptyDir": {}}]
        namespace.create("Pod", name, {"containers": [container], "volumes": volumes})
    for name in flags_by_pod:
        namespace.status(name, lambda status: status["job"]["state"] == "running")
