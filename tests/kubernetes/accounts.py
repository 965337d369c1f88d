"""Service accounts with chosen rights, and the files and variables that a pod of theirs has."""

import itertools
import shutil

from tests.harness import wait_until

_numbers = itertools.count()


def rule(resource, *verbs, name=None):
    group = "coordination.k8s.io" if resource == "leases" else ""
    names = [name] if name else []
    return {"apiGroups": [group], "resources": [resource], "resourceNames": names, "verbs": verbs}


def rendezvous_rules(name=None):
    """The documented rules for the objects of that name, or else for creating any objects."""
    create = [] if name else ["create"]
    return [
        rule("configmaps", "list", "watch", "patch", *create, name=name),
        rule("leases", "get", "patch", *create, name=name),
    ]


def empty_objects(name):
    """The ConfigMap and the Lease as a chart creates them."""
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}},
        {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}},
    ]


class Account:
    """A service account in the default namespace. Rules for nodes go in a ClusterRole."""

    def __init__(self, plane, rules=(), objects=()):
        self._plane, self.name = plane, f"account-{next(_numbers)}"
        for_nodes = [rule for rule in rules if rule["resources"] == ["nodes"]]
        plane.create(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": self.name}},
            *objects,
            *self._bind("ClusterRole", for_nodes),
            *self._bind("Role", [rule for rule in rules if rule not in for_nodes]),
        )
        for granted in rules[-1:]:
            target = "/".join(granted["resources"] + granted["resourceNames"])
            user = f"--as=system:serviceaccount:default:{self.name}"
            ask = ["kubectl", "auth", "can-i", user, granted["verbs"][0], target]
            wait_until(lambda ask=ask: plane.run(*ask).returncode == 0, "the role binding")

    def environment(self, *token_flags):
        """Returns the variables of a container that has a new token of this account."""
        plane = self._plane
        directory = plane.directory / f"{self.name}-files-{next(_numbers)}"
        directory.mkdir()
        (directory / "token").write_text(plane.kubectl("create", "token", self.name, *token_flags))
        (directory / "namespace").write_text("default")
        shutil.copy(plane.ca_file, directory / "ca.crt")
        return {
            "KUBERNETES_SERVICE_HOST": plane.host,
            "KUBERNETES_SERVICE_PORT": str(plane.port),
            "ELASTICD_SERVICE_ACCOUNT_DIR": str(directory),
        }

    def pod(self, name, node, **spec):
        """Creates a pod that no kubelet runs, and returns the variables of its container."""
        containers = [{"name": "main", "image": "none"}]
        spec |= {"nodeName": node, "serviceAccountName": self.name, "containers": containers}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self._plane.create(pod)
        return self.environment("--bound-object-kind=Pod", f"--bound-object-name={name}")

    def _bind(self, kind, rules):
        if not rules:
            return []
        header = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": self.name}}
        subject = {"kind": "ServiceAccount", "name": self.name, "namespace": "default"}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": self.name}
        binding = {"roleRef": role, "subjects": [subject]}
        return [
            header | {"kind": kind, "rules": rules},
            header | binding | {"kind": f"{kind}Binding"},
        ]


def count_requests(plane, resource):
    """Returns how many requests for a resource the server has answered, by verb."""
    counts = {}
    for line in plane.kubectl("get", "--raw=/metrics").splitlines():
        if line.startswith("apiserver_request_total{") and f',resource="{resource}"' in line:
            verb = line.partition('verb="')[2].partition('"')[0]
            counts[verb] = counts.get(verb, 0) + int(line.rpartition(" ")[2])
    return counts
