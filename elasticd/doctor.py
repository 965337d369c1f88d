"""`elasticctl doctor`: is this node fit for a run? Each check has a deadline."""

import asyncio
import configparser
import contextlib
import hashlib
import ipaddress
import json
import os
import resource
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
from pydantic import TypeAdapter

from elasticd import risky_variables, secret_file
from elasticd.agent.cluster import network
from elasticd.agent.cluster.client import stores_for
from elasticd.agent.cluster.codec import Malformed
from elasticd.agent.cluster.store import Store, StoreError
from elasticd.agent.cluster.stored_value import StoredValue
from elasticd.agent.core.faults import HealthPolicy, Remedy
from elasticd.agent.health.gpus import GpuDetector, Reading
from elasticd.agent.offload import in_thread
from elasticd.agent.snapshots.memory import free_bytes, show
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers.environment import helper_argv
from elasticd.errors import UsageError
from elasticd.text import count

_CHECK_S, _NVML_S, _TORCH_S = 30.0, 20.0, 300.0
_MIN_FILES = 65536
_LOW_BYTES = 1 << 30
_ASK_TORCH = """
import json, torch, torch.distributed as dist
print(json.dumps([torch.__version__, torch.cuda.device_count(), dist.is_available()]))
"""


@dataclass(frozen=True)
class Result:
    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    mend: str | None = None


@dataclass(frozen=True)
class Patient:
    spec: JobSpec
    checkpoint_dir: Path | None
    etc: Path = Path("/etc")
    uid: int = os.getuid()


def examine(patient: Patient) -> list[Result]:
    async def run(check: Callable[[Patient], Iterator[Result]]) -> list[Result]:
        name = check.__name__[1:]
        try:
            timeout_s = _TORCH_S if check is _torch else _CHECK_S
            return await in_thread(lambda: list(check(patient)), timeout_s, "the check")
        except (OSError, subprocess.SubprocessError) as error:
            mend = "look for a stuck driver, file system or name server"
            return [Result(name, "error", str(error), mend)]

    async def run_all() -> list[list[Result]]:
        of_the_cluster = (_secret, _store, _addresses)
        checks = (_gpus, _torch, *of_the_cluster, _limits, _memory, _checkpoints, _variables)
        return await asyncio.gather(*map(run, checks))

    return [result for results in asyncio.run(run_all()) for result in results]


def _gpus(patient: Patient) -> Iterator[Result]:
    spec = patient.spec
    # NVML can block beyond SIGKILL, so the process is not waited for after that.
    argv, quiet = helper_argv("elasticd.agent.health.survey"), subprocess.DEVNULL
    survey = subprocess.Popen(argv, env=spec.env, stdout=subprocess.PIPE, stderr=quiet)
    try:
        found = json.loads(survey.communicate(timeout=_NVML_S)[0] or '{"problem": "it crashed"}')
    except subprocess.TimeoutExpired:
        survey.kill()
        found = {"problem": f"no answer in {_NVML_S:.0f} s"}
    if found.get("is_absent"):
        yield Result("driver", "warning", "there is no NVIDIA driver", "for GPUs, install one")
        return
    if "problem" in found:
        text = f"NVML cannot list the GPUs ({found['problem']})"
        yield Result("driver", "error", text, "reload the driver, or reboot")
        return
    yield Result("driver", "ok", f"version {found['driver'] or 'unknown'}")
    readings = TypeAdapter(list[Reading]).validate_python(found["readings"])
    findings = GpuDetector(spec.workers).update(readings)
    for finding in findings:
        if (spec.cluster.health or HealthPolicy()).remedy(finding) >= Remedy.SIDELINE:
            mend = "reset it (nvidia-smi -r), and replace it if this comes back"
            yield Result("gpus", "error", finding.text, mend)
        else:
            yield Result("gpus", "warning", finding.text, "see nvidia-smi -q")
    for gpu in readings:
        if (gpu.memory_used or 0) > 0.1 * (gpu.memory_total or float("inf")):
            text = f"{gpu.uuid}: {show(gpu.memory_used or 0)} are in use"
            yield Result("gpus", "warning", text, "nvidia-smi shows by whom")
    if len(readings) < spec.workers:
        text = f"{count(len(readings), 'GPU')} for {count(spec.workers, 'worker')}"
        yield Result("gpus", "warning", text, "check CUDA_VISIBLE_DEVICES and nproc_per_node")
    elif not findings:
        yield Result("gpus", "ok", f"{count(len(readings), 'GPU')} without a fault")
    try:
        os.close(os.open(spec.kernel_log, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        text = f"cannot read {spec.kernel_log} ({error.strerror}), so some Xids would be missed"
        yield Result(
            "gpus", "warning", text, "the shipped unit can; or set kernel.dmesg_restrict=0"
        )


def _torch(patient: Patient) -> Iterator[Result]:
    python, env = patient.spec.command.python, patient.spec.env
    argv = [python, "-c", _ASK_TORCH]
    done = subprocess.run(argv, env=env, capture_output=True, cwd="/", timeout=_TORCH_S - 5)
    if done.returncode:
        words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield Result("torch", "error", f"{python}: {words}", "install torch there")
        return
    version, devices, is_distributed = json.loads(done.stdout.splitlines()[-1])
    if is_distributed:
        yield Result("torch", "ok", f"{version}, which sees {count(devices, 'GPU')}")
    else:
        yield Result("torch", "error", f"{version} lacks torch.distributed", "install a full build")


def _secret(patient: Patient) -> Iterator[Result]:
    cluster = patient.spec.cluster
    if cluster.insecure:
        text = "there is none: anybody who can reach a node can join the job and read its state"
        yield Result("secret", "warning", text, "drop --insecure")
        return
    try:
        if cluster.is_alone:
            yield _unused_secret()
            return
        cluster = secret_file.with_secret(cluster)
    except UsageError as error:
        level: Literal["warning", "error"] = "warning" if cluster.is_alone else "error"
        yield Result("secret", level, str(error), "give every node the same private file")
        return
    text = f"{cluster.secret_file} {_fingerprint(cluster.secret)}"
    yield Result("secret", "ok", text)


def _unused_secret() -> Result:
    """`doctor` without flags checks for one node, but the user may well run several."""
    text, path = "a job of one node needs none", secret_file.in_home()
    if os.path.exists(path):
        text += f"; {path} {_fingerprint(secret_file.read('--secret-file', path))}"
    return Result("secret", "ok", text)


def _fingerprint(secret: bytes) -> str:
    digest = hashlib.sha256(b"fingerprint " + secret).hexdigest()[:8]
    return f"has the fingerprint {digest}, which must be the same on every node"


def _store(patient: Patient) -> Iterator[Result]:
    async def read(store: Store) -> Result:
        try:
            value = (await store.read()).value
            if value is not None:
                with contextlib.suppress(UsageError):  # the check of the secret reports that
                    await StoredValue(secret_file.with_secret(cluster)).open(value)
        except Malformed as error:
            text = f"{store.name} holds {error}"
            return Result("store", "error", text, "use the job's secret, or another --rdzv-id")
        except StoreError as error:
            if cluster.is_embedded and "refused" in str(error):
                mend = "that is normal until its own node has started"
                return Result("store", "warning", str(error), mend)
            return Result("store", "error", str(error), "check the endpoint and the firewall")
        finally:
            await store.close()
        return Result("store", "ok", f"{store.name} answers")

    async def read_all() -> list[Result]:
        return await asyncio.gather(*map(read, stores_for(cluster)))

    cluster = patient.spec.cluster
    if cluster.is_alone:
        yield Result("store", "ok", "a job of one node needs none")
    else:
        yield from asyncio.run(read_all())


def _addresses(patient: Patient) -> Iterator[Result]:
    cluster, env, problems = patient.spec.cluster, patient.spec.env, []
    host = "localhost" if cluster.is_alone else cluster.local_addr
    host = host or network.own_host(cluster.endpoints)
    if not network.is_local(host):
        problems.append(("error", f"{host} is not an address of this node", "choose one that is"))
    is_far = any(not network.is_local(endpoint) for endpoint, _ in cluster.endpoints)
    is_loopback = network.is_loopback_address(host)
    if is_loopback and (cluster.local_addr or is_far) and not cluster.is_alone:
        text = f"{host} is a loopback address, which nodes on other hosts cannot reach"
        mend = "drop --local-addr, or give it an address on the cluster's network"
        problems.append(("error" if is_far else "warning", text, mend))
    interfaces = psutil.net_if_addrs()
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        wanted = tuple(env.get(name, "^").lstrip("=").split(","))
        if not (wanted[0].startswith("^") or any(one.startswith(wanted) for one in interfaces)):
            text = f"{name}={env[name]} names no interface"
            problems.append(("error", text, f"choose from {', '.join(interfaces)}"))
    if is_far and "GLOO_SOCKET_IFNAME" not in env and _is_loopback(socket.gethostname()):
        text = "this host's name resolves to loopback or to nothing, and gloo would offer that"
        problems.append(("warning", text, "mend /etc/hosts, or set GLOO_SOCKET_IFNAME"))
    for port in sorted((patient.spec.sysfs / "class" / "infiniband").glob("*/ports/*/state")):
        if "ACTIVE" not in port.read_text():
            text = f"InfiniBand port {port.parents[2].name}:{port.parent.name} is down"
            problems.append(("warning", text, "check its cable, unless it is unused"))
    for level, text, mend in problems:
        yield Result("addresses", "error" if level == "error" else "warning", text, mend)
    if problems:
        return
    if cluster.is_alone:
        text = "a job of one node needs none; to check for several, give --nnodes and the endpoint"
    elif is_loopback:
        text = f"only nodes on this host would reach this one, at {host}"
    else:
        text = f"other nodes would reach this one at {host}"
    yield Result("addresses", "ok", text)


def _limits(patient: Patient) -> Iterator[Result]:
    locked, files = (
        resource.getrlimit(r)[0] for r in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)
    )
    found = []
    if locked != resource.RLIM_INFINITY:
        text = f"locked memory is limited to {show(locked)}, and InfiniBand needs more"
        found.append((text, "ulimit -l unlimited; the shipped unit has LimitMEMLOCK=infinity"))
    if 0 <= files < _MIN_FILES:
        text = f"a process may open {files} files, and a large job needs more"
        found.append((text, f"ulimit -n {_MIN_FILES}; the shipped unit has LimitNOFILE"))
    if _removes_ipc(patient.etc, patient.uid):
        text = "logind's RemoveIPC is on: a logout deletes NCCL's and the loaders' shared memory"
        found.append((text, "set RemoveIPC=no in logind.conf, or run as a system user"))
    yield from (Result("limits", "warning", text, mend) for text, mend in found)
    if not found:
        yield Result("limits", "ok", f"unlimited locked memory, and {files} open files")


def _memory(patient: Patient) -> Iterator[Result]:
    free = free_bytes(patient.spec.sysfs)
    text = f"{show(free)} can be had for snapshots, enough for a state of {show(free / 6)}"
    if free < _LOW_BYTES:
        yield Result("memory", "warning", text, "free some, or raise the cgroup's limit")
    else:
        yield Result("memory", "ok", text)
    with contextlib.suppress(OSError):
        if (shared := psutil.disk_usage("/dev/shm").free) < _LOW_BYTES:
            text = f"/dev/shm has {show(shared)} free, and NCCL and data loaders use it"
            yield Result("memory", "warning", text, "in a container, use --shm-size or --ipc=host")


def _checkpoints(patient: Patient) -> Iterator[Result]:
    if patient.checkpoint_dir is None:
        yield Result("checkpoints", "warning", "not checked", "name them with --checkpoint-dir")
        return
    wanted = patient.checkpoint_dir.absolute()
    folder = next(path for path in (wanted, *wanted.parents) if path.exists()).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".doctor-") as trial:
            Path(trial, "a").mkdir()
            with Path(trial, "a", "file").open("wb", buffering=0) as file:
                file.write(bytes(4096))
                os.fsync(file.fileno())
            Path(trial, "a").rename(Path(trial, "b"))
    except OSError as error:
        text = f"cannot write, sync and rename in {folder} ({error.strerror})"
        yield Result("checkpoints", "error", text, "mend its permissions, or choose another")
        return
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"
    free = psutil.disk_usage(str(folder)).free
    text = f"{folder} is on {kind}, with {show(free)} free"
    is_local = kind in ("ext4", "xfs", "btrfs", "overlay", "zfs")
    if kind == "tmpfs" or free < _LOW_BYTES:
        yield Result("checkpoints", "warning", text, "choose a disk with room")
    elif is_local and not patient.spec.cluster.is_alone:
        yield Result("checkpoints", "warning", text, "choose storage that all nodes share")
    else:
        yield Result("checkpoints", "ok", text)


def _variables(patient: Patient) -> Iterator[Result]:
    risks = [found for item in patient.spec.env.items() if (found := risky_variables.risk(*item))]
    yield from (Result("variables", "warning", text, mend) for text, mend in risks)
    if not risks:
        yield Result("variables", "ok", "no risky NCCL or CUDA setting")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except (OSError, UnicodeError):
        return True


def _removes_ipc(etc: Path, uid: int) -> bool:
    """It is on by default, and spares root and system users."""
    files = [etc / "systemd/logind.conf", *sorted(etc.glob("systemd/logind.conf.d/*.conf"))]
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        if uid < 1000 or not settings.read(files):
            return False
    return settings.get("Login", "RemoveIPC", fallback="yes").lower() in ("yes", "true", "1", "on")
