"""A control plane and machines that run pods, in namespaces that have no route out."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from tests.harness import need, need_program, run, wait_until
from tests.kubernetes import image
from tests.kubernetes.control_plane import SERVICE_IP, ControlPlane, kubernetes_program

_CNI_PLUGINS = Path("/usr/lib/cni")
_DNS_IP = "10.96.0.10"
_DNS_CONFIG = """
. {{
    bind {address}
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} test
    }}
}}
"""
_UNSHARE = "unshare --mount --net --uts --ipc --cgroup --pid --fork --kill-child --mount-proc"
# Neither program may lower an OOM score or raise a limit, which would need CAP_SYS_RESOURCE.
_CONTAINERD_CONFIG = """
version = 2
root = "/var/lib/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
cni = {{ bin_dir = "{plugins}", conf_dir = "{directory}/cni" }}
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{directory}/container.json"
"""
_KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "healthzPort": 0,
    "clusterDNS": [_DNS_IP],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "oomScoreAdj": 0,
    "maxOpenFiles": 4096,
}


class Cluster(ControlPlane):
    """Each machine has a real kubelet and containerd, and gives its pods addresses of their own."""

    def __init__(self, directory, machines=("machine-a",)):
        for program in ("containerd", "ctr", "runc", "ip"):
            need_program(program)
        need((_CNI_PLUGINS / "bridge").exists(), "the package containernetworking-plugins")
        need(run(*_UNSHARE.split(), "true").returncode == 0, "the privilege to make namespaces")
        need(Path("/sys/fs/cgroup/memory/tasks").exists(), "cgroup v1")
        with contextlib.ExitStack() as cleanup:
            self._namespaces = cleanup.enter_context(_start_machines(directory, machines))
            enter = ["nsenter", "--net", f"--target={self._namespaces.pid}"]
            super().__init__(directory, host=SERVICE_IP, port=443, wrapper=enter)
            cleanup.push(self._cleanup)
            self._start_controllers()
            self._start_dns()
            wait_until(lambda: self._count_schedulable_nodes() == len(machines), "the kubelets")
            self._machines_and_control_plane = cleanup.pop_all()

    def processes(self, pod):
        """Returns the processes of the pod's first container, beginning with its PID 1."""
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        found = []
        for process in psutil.Process(self._namespaces.pid).children(recursive=True):
            with contextlib.suppress(OSError):
                if container in Path(f"/proc/{process.pid}/cgroup").read_text():
                    found.append(process)
        return sorted(found, key=lambda process: process.create_time())

    def _start_controllers(self):
        flags = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        self._start("kube-scheduler", *flags)
        # A claim that the controller sees before its volume waits for the next sync.
        flags.append("--pvclaimbinder-sync-period=1s")
        self._start("kube-controller-manager", *flags, f"--root-ca-file={self.ca_file}")

    def _start_dns(self):
        run(*self._wrapper, "ip", "address", "add", _DNS_IP, "dev", "lo")
        config = self.directory / "Corefile"
        config.write_text(_DNS_CONFIG.format(address=_DNS_IP, kubeconfig=self.kubeconfig))
        self._start("coredns", "-conf", config)

    def _count_schedulable_nodes(self):
        nodes = (self.get("nodes") or {"items": []})["items"]
        return sum(not node["spec"].get("taints") for node in nodes)

    def __exit__(self, *_):
        self._machines_and_control_plane.close()


@contextlib.contextmanager
def _start_machines(directory, machines):
    image.write_archive(directory)
    addresses = {name: f"10.99.0.{number}" for number, name in enumerate(machines, 1)}
    for number, (name, address) in enumerate(addresses.items(), 1):
        _write_machine_configs(directory / name, address, number)
    script = [Path(__file__).with_name("machines.sh"), *map("=".join, addresses.items())]
    path = f"{Path(kubernetes_program('kubelet')).parent}:{os.environ['PATH']}"
    with _own_cgroups() as cgroups:
        join = "".join(f"echo $$ > '{cgroup}/cgroup.procs'; " for cgroup in cgroups)
        with subprocess.Popen(
            ["sh", "-ec", f'{join} exec {_UNSHARE} "$@"', "sh", *script],
            cwd=directory,
            env={"PATH": path, "SERVICE_IP": SERVICE_IP},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:
            assert process.stdout.readline() == b"ready\n"
            yield process


def _write_machine_configs(directory, address, number):
    (directory / "cni").mkdir(parents=True)
    (directory / "containerd.toml").write_text(
        _CONTAINERD_CONFIG.format(
            pause_image=image.PAUSE_IMAGE, plugins=_CNI_PLUGINS, directory=directory
        )
    )
    container = json.loads(run("ctr", "oci", "spec").stdout)
    del container["process"]["rlimits"]
    container["mounts"] += [
        {"destination": inside, "source": outside, "type": "bind", "options": ["bind", "ro"]}
        for inside, outside in image.MOUNTS.items()
    ]
    bridge = {"type": "bridge", "bridge": f"cni{number}", "isDefaultGateway": True}
    bridge["ipam"] = {"type": "host-local", "subnet": f"10.244.{number}.0/24"}
    files = {
        "container.json": container,
        "cni/pods.conflist": {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]},
        "kubelet.json": {**_KUBELET_CONFIG, "address": address, "cgroupRoot": f"/{directory.name}"},
    }
    for name, contents in files.items():
        (directory / name).write_text(json.dumps(contents))


@contextlib.contextmanager
def _own_cgroups():
    """Makes a cgroup below this process's in each hierarchy, and later removes it with its tree."""
    made = []
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                continue  # the hierarchy of cgroup v2
            parent = Path(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}")
            cgroup = parent / f"elasticd-kubernetes-{os.getpid()}"
            cgroup.mkdir()
            made.append(cgroup)
            if controllers == "cpuset":  # a new cpuset has no CPUs, and takes no process
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (cgroup / name).write_text((parent / name).read_text())
                (cgroup / "cgroup.clone_children").write_text("1")
        yield made
    finally:
        for cgroup in made:
            remove = ["find", cgroup, "-depth", "-type", "d", "-delete"]
            wait_until(lambda argv=remove: run(*argv).returncode == 0, f"the end of {cgroup}")
