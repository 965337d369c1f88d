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

import msgspec
import psutil
from msgspec import Struct, field

from elasticd.agent import net
from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model.faults import FaultAction, HealthPolicy
from elasticd.agent.health.gpus import GpuDetector, GpuReading
from elasticd.agent.process.environment import helper_argv
from elasticd.agent.rendezvous.backend import BackendError, RendezvousBackend
from elasticd.agent.rendezvous.client import create_backends
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.snapshots.memory_budget import format_bytes, free_bytes
from elasticd.agent.spec import JobSpec
from elasticd.agent.transport.codec import MalformedError
from elasticd.checks import env_vars
from elasticd.config import secret_file
from elasticd.errors import UsageError
from elasticd.text import format_count

_CHECK_TIMEOUT_S, _NVML_TIMEOUT_S, _TORCH_TIMEOUT_S = 30.0, 20.0, 300.0
_MIN_OPEN_FILES = 65536
_MIN_FREE_BYTES = 1 << 30
_TORCH_INFO_CODE = """
import json, torch, torch.distributed as dist
print(json.dumps([torch.__version__, torch.cuda.device_count(), dist.is_available()]))
"""


class CheckResult(Struct, frozen=True):
    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str | None = field(name="mend", default=None)


@dataclass(frozen=True)
class CheckContext:
    spec: JobSpec
    checkpoint_dir: Path | None
    etc_dir: Path = Path("/etc")
    uid: int = os.getuid()


def run_checks(patient: CheckContext) -> list[CheckResult]:
    async def run(check: Callable[[CheckContext], Iterator[CheckResult]]) -> list[CheckResult]:
        name = check.__name__[1:]
        try:
            timeout_s = _TORCH_TIMEOUT_S if check is _torch else _CHECK_TIMEOUT_S
            return await run_in_thread(lambda: list(check(patient)), timeout_s, "the check")
        except (OSError, subprocess.SubprocessError) as error:
            mend = "look for a stuck driver, file system or name server"
            return [CheckResult(name, "error", str(error), mend)]

    async def run_all() -> list[list[CheckResult]]:
        of_the_cluster = (_secret, _store, _addresses)
        checks = (_gpus, _torch, *of_the_cluster, _limits, _memory, _checkpoints, _variables)
        return await asyncio.gather(*map(run, checks))

    return [result for results in asyncio.run(run_all()) for result in results]


def _gpus(patient: CheckContext) -> Iterator[CheckResult]:
    spec = patient.spec
    # NVML can block beyond SIGKILL, so the process is not waited for after that.
    argv, quiet = helper_argv("elasticd.agent.health.nvml_dump"), subprocess.DEVNULL
    survey = subprocess.Popen(argv, env=spec.env, stdout=subprocess.PIPE, stderr=quiet)
    try:
        found = json.loads(
            survey.communicate(timeout=_NVML_TIMEOUT_S)[0] or '{"problem": "it crashed"}'
        )
    except subprocess.TimeoutExpired:
        survey.kill()
        found = {"problem": f"no answer in {_NVML_TIMEOUT_S:.0f} s"}
    if found.get("is_absent"):
        yield CheckResult("driver", "warning", "there is no NVIDIA driver", "for GPUs, install one")
        return
    if "problem" in found:
        text = f"NVML cannot list the GPUs ({found['problem']})"
        yield CheckResult("driver", "error", text, "reload the driver, or reboot")
        return
    yield CheckResult("driver", "ok", f"version {found['driver'] or 'unknown'}")
    readings = msgspec.convert(found["readings"], list[GpuReading])
    findings = GpuDetector(spec.local_world_size).update(readings)
    for finding in findings:
        if (spec.rendezvous.health or HealthPolicy()).action_for(finding) >= FaultAction.SIDELINE:
            mend = "reset it (nvidia-smi -r), and replace it if this comes back"
            yield CheckResult("gpus", "error", finding.text, mend)
        else:
            yield CheckResult("gpus", "warning", finding.text, "see nvidia-smi -q")
    for gpu in readings:
        if (gpu.memory_used or 0) > 0.1 * (gpu.memory_total or float("inf")):
            text = f"{gpu.uuid}: {format_bytes(gpu.memory_used or 0)} are in use"
            yield CheckResult("gpus", "warning", text, "nvidia-smi shows by whom")
    if len(readings) < spec.local_world_size:
        text = f"{format_count(len(readings), 'GPU')} for {format_count(spec.local_world_size, 'worker')}"
        yield CheckResult("gpus", "warning", text, "check CUDA_VISIBLE_DEVICES and nproc_per_node")
    elif not findings:
        yield CheckResult("gpus", "ok", f"{format_count(len(readings), 'GPU')} without a fault")
    try:
        os.close(os.open(spec.kernel_log, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        text = f"cannot read {spec.kernel_log} ({error.strerror}), so some Xids would be missed"
        yield CheckResult(
            "gpus", "warning", text, "the shipped unit can; or set kernel.dmesg_restrict=0"
        )


def _torch(patient: CheckContext) -> Iterator[CheckResult]:
    python, env = patient.spec.entrypoint.python, patient.spec.env
    argv = [python, "-c", _TORCH_INFO_CODE]
    done = subprocess.run(argv, env=env, capture_output=True, cwd="/", timeout=_TORCH_TIMEOUT_S - 5)
    if done.returncode:
        words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield CheckResult("torch", "error", f"{python}: {words}", "install torch there")
        return
    version, devices, is_distributed = json.loads(done.stdout.splitlines()[-1])
    if is_distributed:
        yield CheckResult("torch", "ok", f"{version}, which sees {format_count(devices, 'GPU')}")
    else:
        yield CheckResult(
            "torch", "error", f"{version} lacks torch.distributed", "install a full build"
        )


def _secret(patient: CheckContext) -> Iterator[CheckResult]:
    cluster = patient.spec.rendezvous
    if cluster.insecure:
        text = "there is none: anybody who can reach a node can join the job and read its state"
        yield CheckResult("secret", "warning", text, "drop --insecure")
        return
    try:
        if cluster.is_standalone:
            yield _standalone_secret_result()
            return
        cluster = secret_file.with_secret(cluster)
    except UsageError as error:
        level: Literal["warning", "error"] = "warning" if cluster.is_standalone else "error"
        yield CheckResult("secret", level, str(error), "give every node the same private file")
        return
    text = f"{cluster.secret_file} {_describe_fingerprint(cluster.secret)}"
    yield CheckResult("secret", "ok", text)


def _standalone_secret_result() -> CheckResult:
    """`doctor` without flags checks for one node, but the user may well run several."""
    text, path = "a job of one node needs none", secret_file.user_secret_path()
    if os.path.exists(path):
        text += f"; {path} {_describe_fingerprint(secret_file.read('--secret-file', path))}"
    return CheckResult("secret", "ok", text)


def _describe_fingerprint(secret: bytes) -> str:
    digest = hashlib.sha256(b"fingerprint " + secret).hexdigest()[:8]
    return f"has the fingerprint {digest}, which must be the same on every node"


def _store(patient: CheckContext) -> Iterator[CheckResult]:
    async def read(store: RendezvousBackend) -> CheckResult:
        try:
            value = (await store.read()).value
            if value is not None:
                with contextlib.suppress(UsageError):  # the check of the secret reports that
                    await BackendValueCodec(secret_file.with_secret(cluster)).decode(value)
        except MalformedError as error:
            text = f"{store.name} holds {error}"
            return CheckResult("store", "error", text, "use the job's secret, or another --rdzv-id")
        except BackendError as error:
            if cluster.has_embedded_backend and "refused" in str(error):
                mend = "that is normal until its own node has started"
                return CheckResult("store", "warning", str(error), mend)
            return CheckResult("store", "error", str(error), "check the endpoint and the firewall")
        finally:
            await store.close()
        return CheckResult("store", "ok", f"{store.name} answers")

    async def read_all() -> list[CheckResult]:
        return await asyncio.gather(*map(read, create_backends(cluster)))

    cluster = patient.spec.rendezvous
    if cluster.is_standalone:
        yield CheckResult("store", "ok", "a job of one node needs none")
    else:
        yield from asyncio.run(read_all())


def _addresses(patient: CheckContext) -> Iterator[CheckResult]:
    cluster, env, problems = patient.spec.rendezvous, patient.spec.env, []
    host = "localhost" if cluster.is_standalone else cluster.local_addr
    host = host or net.find_own_host(cluster.endpoints)
    if not net.is_local(host):
        problems.append(("error", f"{host} is not an address of this node", "choose one that is"))
    is_far = any(not net.is_local(endpoint) for endpoint, _ in cluster.endpoints)
    is_loopback = net.is_loopback_address(host)
    if is_loopback and (cluster.local_addr or is_far) and not cluster.is_standalone:
        text = f"{host} is a loopback address, which nodes on other hosts cannot reach"
        mend = "drop --local-addr, or give it an address on the cluster's network"
        problems.append(("error" if is_far else "warning", text, mend))
    interfaces = psutil.net_if_addrs()
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        wanted = tuple(env.get(name, "^").lstrip("=").split(","))
        if not (wanted[0].startswith("^") or any(one.startswith(wanted) for one in interfaces)):
            text = f"{name}={env[name]} names no interface"
            problems.append(("error", text, f"choose from {', '.join(interfaces)}"))
    if is_far and "GLOO_SOCKET_IFNAME" not in env and _resolves_to_loopback(socket.gethostname()):
        text = "this host's name resolves to loopback or to nothing, and gloo would offer that"
        problems.append(("warning", text, "mend /etc/hosts, or set GLOO_SOCKET_IFNAME"))
    for port in sorted((patient.spec.sysfs / "class" / "infiniband").glob("*/ports/*/state")):
        if "ACTIVE" not in port.read_text():
            text = f"InfiniBand port {port.parents[2].name}:{port.parent.name} is down"
            problems.append(("warning", text, "check its cable, unless it is unused"))
    for level, text, mend in problems:
        yield CheckResult("addresses", "error" if level == "error" else "warning", text, mend)
    if problems:
        return
    if cluster.is_standalone:
        text = "a job of one node needs none; to check for several, give --nnodes and the endpoint"
    elif is_loopback:
        text = f"only nodes on this host would reach this one, at {host}"
    else:
        text = f"other nodes would reach this one at {host}"
    yield CheckResult("addresses", "ok", text)


def _limits(patient: CheckContext) -> Iterator[CheckResult]:
    locked, files = (
        resource.getrlimit(r)[0] for r in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)
    )
    found = []
    if locked != resource.RLIM_INFINITY:
        text = f"locked memory is limited to {format_bytes(locked)}, and InfiniBand needs more"
        found.append((text, "ulimit -l unlimited; the shipped unit has LimitMEMLOCK=infinity"))
    if 0 <= files < _MIN_OPEN_FILES:
        text = f"a process may open {files} files, and a large job needs more"
        found.append((text, f"ulimit -n {_MIN_OPEN_FILES}; the shipped unit has LimitNOFILE"))
    if _logind_removes_ipc(patient.etc_dir, patient.uid):
        text = "logind's RemoveIPC is on: a logout deletes NCCL's and the loaders' shared memory"
        found.append((text, "set RemoveIPC=no in logind.conf, or run as a system user"))
    yield from (CheckResult("limits", "warning", text, mend) for text, mend in found)
    if not found:
        yield CheckResult("limits", "ok", f"unlimited locked memory, and {files} open files")


def _memory(patient: CheckContext) -> Iterator[CheckResult]:
    free = free_bytes(patient.spec.sysfs)
    text = f"{format_bytes(free)} can be had for snapshots, enough for a state of {format_bytes(free / 6)}"
    if free < _MIN_FREE_BYTES:
        yield CheckResult("memory", "warning", text, "free some, or raise the cgroup's limit")
    else:
        yield CheckResult("memory", "ok", text)
    with contextlib.suppress(OSError):
        if (shared := psutil.disk_usage("/dev/shm").free) < _MIN_FREE_BYTES:
            text = f"/dev/shm has {format_bytes(shared)} free, and NCCL and data loaders use it"
            yield CheckResult(
                "memory", "warning", text, "in a container, use --shm-size or --ipc=host"
            )


def _checkpoints(patient: CheckContext) -> Iterator[CheckResult]:
    if patient.checkpoint_dir is None:
        yield CheckResult(
            "checkpoints", "warning", "not checked", "name them with --checkpoint-dir"
        )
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
        yield CheckResult("checkpoints", "error", text, "mend its permissions, or choose another")
        return
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"
    free = psutil.disk_usage(str(folder)).free
    text = f"{folder} is on {kind}, with {format_bytes(free)} free"
    is_local = kind in ("ext4", "xfs", "btrfs", "overlay", "zfs")
    if kind == "tmpfs" or free < _MIN_FREE_BYTES:
        yield CheckResult("checkpoints", "warning", text, "choose a disk with room")
    elif is_local and not patient.spec.rendezvous.is_standalone:
        yield CheckResult("checkpoints", "warning", text, "choose storage that all nodes share")
    else:
        yield CheckResult("checkpoints", "ok", text)


def _variables(patient: CheckContext) -> Iterator[CheckResult]:
    risks = [found for item in patient.spec.env.items() if (found := env_vars.find_risk(*item))]
    yield from (CheckResult("variables", "warning", text, mend) for text, mend in risks)
    if not risks:
        yield CheckResult("variables", "ok", "no risky NCCL or CUDA setting")


def _resolves_to_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except (OSError, UnicodeError):
        return True


def _logind_removes_ipc(etc: Path, uid: int) -> bool:
    """It is on by default, and spares root and system users."""
    files = [etc / "systemd/logind.conf", *sorted(etc.glob("systemd/logind.conf.d/*.conf"))]
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        if uid < 1000 or not settings.read(files):
            return False
    return settings.get("Login", "RemoveIPC", fallback="yes").lower() in ("yes", "true", "1", "on")
