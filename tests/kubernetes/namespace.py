"""A namespace of a cluster as a user has it: with a shared volume, and kubectl and helm."""

import contextlib
import json
import signal
import time

from tests.cluster import send
from tests.harness import PATIENCE_S, ROOT
from tests.kubernetes.image import IMAGE

CHART = ROOT / "helm" / "elasticd"
ENFORCE = "pod-security.kubernetes.io/enforce"
_POLL_S = 0.5  # each poll starts kubectl


class Namespace(contextlib.AbstractContextManager):
    """Its claim `training` is `directory` on every machine. It admits only restricted pods."""

    def __init__(self, cluster, name, directory):
        self.cluster, self.name, self.directory = cluster, name, directory
        directory.chmod(0o777)
        labels = {ENFORCE: "restricted"}
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        volume = {**modes, "capacity": size, "hostPath": {"path": str(directory)}}
        volume["claimRef"] = {"namespace": name, "name": "training"}
        claim = {**modes, "resources": {"requests": size}, "volumeName": name}
        cluster.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": name},
                "spec": volume,
            },
        )
        self.create("PersistentVolumeClaim", "training", claim)

    def kubectl(self, *args):
        return self.cluster.kubectl(f"--namespace={self.name}", *args)

    def helm(self, *args):
        return self.cluster.helm(f"--namespace={self.name}", *args)

    def get(self, *args):
        return self.cluster.get(f"--namespace={self.name}", *args)

    def create(self, kind, name, spec, api_version="v1", **metadata):
        metadata |= {"name": name, "namespace": self.name}
        self.cluster.create(
            {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
        )

    def install(self, release, **values):
        values |= {"image": IMAGE, "storage": {"claimName": "training"}}
        (self.directory / "values.json").write_text(json.dumps(values))
        self.helm("install", release, CHART, "--values", self.directory / "values.json")

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(_POLL_S)
        return result

    def pods(self, phase=None):
        pods = (self.get("pods") or {"items": []})["items"]
        return [pod for pod in pods if phase in (None, pod["status"]["phase"])]

    def running_pod(self, host):
        """Waits for a running pod that has this host name, and is not being deleted."""

        def find():
            for pod in self.pods("Running"):
                name = pod["spec"].get("hostname", pod["metadata"]["name"])
                if name == host and "deletionTimestamp" not in pod["metadata"]:
                    return pod
            return None

        return self.until(find, f"a pod for {host}")

    def status(self, host, condition=lambda status: True):
        """Waits until `elasticctl status` in that host's pod meets the condition."""

        def check():
            pod = self.running_pod(host)["metadata"]["name"]
            command = ["--namespace", self.name, "exec", pod, "--", "elasticctl", "status"]
            done = self.cluster.run("kubectl", *command, "--json")
            status = json.loads(done.stdout or "null")
            return status and condition(status) and status

        return self.until(check, f"the status of {host}")

    def job_result(self, name):
        """Waits for the Job's end, and returns `Complete` or `Failed`."""

        def find():
            conditions = self.get("job", name)["status"].get("conditions", [])
            return {"Complete", "Failed"} & {condition["type"] for condition in conditions}

        return self.until(find, f"the end of the Job {name}").pop()

    def events(self):
        """Returns the Kubernetes events that elasticd has created."""
        found = self.get("events", "--field-selector=source=elasticd")
        return found["items"] if found else []

    def kill(self, pod):
        send(self.cluster.processes(pod), signal.SIGKILL)

    def __exit__(self, *_):
        """Keeps the pods' output for a failed test's report, and frees the machines."""
        run = self.cluster.run
        for pod in self.pods():
            name = pod["metadata"]["name"]
            log = run("kubectl", "--namespace", self.name, "logs", name).stdout
            (self.directory / f"{name}.err").write_text(log)
        events = run("kubectl", "--namespace", self.name, "get", "events").stdout
        (self.directory / "events.log").write_text(events)
        self.kubectl("delete", "jobs,pods", "--all", "--grace-period=1", "--wait=false")
