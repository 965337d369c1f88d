"""`elasticctl` in real pods that the chart has not set up."""

import pytest

from tests.kubernetes.image import IMAGE

pytestmark = pytest.mark.full
SLEEP = ["--no-python", "sleep", "600"]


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
