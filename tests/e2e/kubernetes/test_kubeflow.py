"""The Kubeflow examples on a real kubelet and DNS.

Kubeflow's operators do not run here. The tests make the pods, Services and variables that the
operators would make from the examples.
"""

import secrets
import shutil

import pytest
import yaml

from tests import dpo_runs
from tests.harness import ROOT, SAMPLE
from tests.kubernetes.image import IMAGE
from tests.kubernetes.namespace import ENFORCE

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def secret_and_data(namespace):
    namespace.kubectl("label", "--overwrite", "namespace", namespace.name, f"{ENFORCE}=baseline")
    value = f"--from-literal=secret={secrets.token_hex(32)}"
    namespace.kubectl("create", "secret", "generic", "elasticd", value)
    shutil.copytree(SAMPLE, namespace.directory / "pairs")


def read_example(name):
    return list(yaml.safe_load_all((ROOT / "examples" / "kubeflow" / name).read_text()))


def set_variables(container, **variables):
    container["image"] = IMAGE
    container["env"] = [{"name": name, "value": str(value)} for name, value in variables.items()]


def assert_has_trained(namespace, world_size):
    lines = dpo_runs.metrics(namespace.directory / "runs" / "dpo")
    assert (lines[-1]["step"], lines[-1]["world_size"]) == (20, world_size)
    assert all(
        pod["status"]["containerStatuses"][0]["restartCount"] == 0 for pod in namespace.pods()
    )


def test_an_elastic_pytorchjob_whose_endpoint_has_no_address_at_first(namespace):
    (job,) = read_example("pytorchjob.yaml")
    policy, worker = job["spec"]["elasticPolicy"], job["spec"]["pytorchReplicaSpecs"]["Worker"]
    pod = worker["template"]["spec"] | {"restartPolicy": worker["restartPolicy"]}
    set_variables(
        pod["containers"][0],
        PET_NNODES=f"{policy['minReplicas']}:{policy['maxReplicas']}",
        PET_RDZV_BACKEND=policy["rdzvBackend"],
        PET_RDZV_ID=policy["rdzvId"],
        PET_RDZV_ENDPOINT="dpo-worker-0:23456",
    )
    for name in ("dpo-worker-1", "dpo-worker-0"):  # the third pod cannot be scheduled
        service = {"clusterIP": "None", "selector": {"pod": name}, "ports": [{"port": 23456}]}
        namespace.create("Service", name, service)
        namespace.create("Pod", name, pod, labels={"pod": name})
        namespace.status(name)
    namespace.until(lambda: len(namespace.pods("Succeeded")) == 2, "the end of the pods")
    assert_has_trained(namespace, world_size=2)


def test_a_trainjob_with_static_ranks(namespace):
    runtime, train_job = read_example("trainjob.yaml")
    trainer = train_job["spec"]["trainer"]
    job = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    pods = trainer["numNodes"]
    job |= {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
    job["template"]["spec"]["subdomain"] = "dpo"
    (container,) = job["template"]["spec"]["containers"]
    container |= {"command": trainer["command"], "args": trainer["args"]}
    set_variables(
        container,
        PET_NNODES=pods,
        PET_NPROC_PER_NODE=trainer["numProcPerNode"],
        PET_MASTER_ADDR="dpo-node-0-0.dpo",
        PET_MASTER_PORT=29500,
    )
    index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    container["env"].append({"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": index}})
    service = {"clusterIP": "None", "publishNotReadyAddresses": True}
    namespace.create("Service", "dpo", service | {"selector": {"job-name": "dpo-node-0"}})
    namespace.create("Job", "dpo-node-0", job, api_version="batch/v1")
    assert namespace.job_result("dpo-node-0") == "Complete"
    assert_has_trained(namespace, world_size=pods)
