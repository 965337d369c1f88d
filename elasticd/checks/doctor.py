"""`elasticctl doctor`: checks whether this node is ready to run a job.

To add a check, write a function with the `@_check("name")` decorator that yields `_ok`, `_warning`
or `_error` results. Each check runs in a thread of its own with a deadline, so it may block.
Results are listed in the order in which the checks are defined here.
"""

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
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import psutil
from msgspec import Struct, field

from elasticd.agent import net
from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import FaultAction, HealthPolicy
from elasticd.agent.health import cuda_client
from elasticd.agent.health.cuda_kernel import CudaReport
from elasticd.agent.health.gpus import GpuDetector, GpuReading
from elasticd.agent.rendezvous.backends.base import BackendError, RendezvousBackend
from elasticd.agent.rendezvous.backends.factory import create_backends
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.snapshots.memory_budget import format_bytes, free_bytes
from elasticd.agent.spec import JobSpec
from elasticd.agent.transport.codec import MalformedError
from elasticd.checks import env_vars, gpu_helpers
from elasticd.config import secret_file
from elasticd.config.settings import FLAG_NAMES
from elasticd.errors import UsageError
from elasticd.text import format_count

_CHECK_TIMEOUT_S = 30.0
_TORCH_TIMEOUT_S = 295.0
_MIN_OPEN_FILES = 65536
_MIN_FREE_BYTES = 1 << 30
_BUSY_GPU_MEMORY_SHARE = 0.1
_SNAPSHOT_COPIES = 6  # the memory that snapshots and replicas need, in multiples of the state
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "overlay", "zfs")
_FIRST_REGULAR_UID = 1000
_TORCH_INFO_CODE = """
import json, torch, torch.distributed as dist
print(json.dumps([torch.__version__, torch.cuda.device_count(), dist.is_available()]))
"""


class CheckResult(Struct, frozen=True):
    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str | None = field(name="mend", default=None)


class CheckContext(Struct, frozen=True):
    spec: JobSpec
    checkpoint_dir: Path | None
    etc_dir: Path = Path("/etc")
    uid: int = field(default_factory=os.getuid)
    names: Mapping[str, str] = field(default_factory=lambda: FLAG_NAMES)  # see DaemonConfig


_CheckFunction = Callable[[CheckContext], Iterable[CheckResult]]


class _Check(NamedTuple):
    function: _CheckFunction
    timeout_s: float


_CHECKS: dict[str, _Check] = {}


def run_checks(context: CheckContext, only: str | None = None) -> list[CheckResult]:
    """Runs all checks concurrently, or only the one with the given name."""

    async def run(name: str) -> list[CheckResult]:
        function, timeout_s = _CHECKS[name]
        try:
            results = await run_in_thread(lambda: list(function(context)), timeout_s, "the check")
        except (OSError, subprocess.SubprocessError) as error:
            results = [_error(str(error), "look for a stuck driver, file system or name server")]
        return [replace(result, check=result.check or name) for result in results]

    async def run_all() -> list[list[CheckResult]]:
        return await asyncio.gather(*map(run, [only] if only else _CHECKS))

    return [result for results in asyncio.run(run_all()) for result in results]


def _check(name: str, timeout_s: float = _CHECK_TIMEOUT_S) -> Callable[[_CheckFunction], None]:
    def register(function: _CheckFunction) -> None:
        _CHECKS[name] = _Check(function, timeout_s)

    return register


# By default a result is listed under the name of the check that yields it. `check` overrides that.
def _ok(text: str, check: str = "") -> CheckResult:
    return CheckResult(check, "ok", text)


def _warning(text: str, fix: str, check: str = "") -> CheckResult:
    return CheckResult(check, "warning", text, fix)


def _error(text: str, fix: str, check: str = "") -> CheckResult:
    return CheckResult(check, "error", text, fix)


@_check("gpus", timeout_s=cuda_client.TIMEOUT_S + _CHECK_TIMEOUT_S)
def _check_gpus(context: CheckContext) -> Iterator[CheckResult]:
    spec = context.spec
    cuda = gpu_helpers.run_cuda_test(spec.env)
    dump = gpu_helpers.dump_nvml(spec.env, cuda.uuids)
    if dump.get("is_absent"):
        yield _warning("there is no NVIDIA driver", "install one to use GPUs", check="driver")
        return
    if "problem" in dump:
        text = f"NVML cannot list the GPUs ({dump['problem']})"
        yield _error(text, "reload the driver, or reboot", check="driver")
        return
    yield _ok(f"version {dump['driver'] or 'unknown'}", check="driver")
    readings = msgspec.convert(dump["readings"], list[GpuReading])
    yield from _describe_cuda(cuda, has_gpus=bool(readings))
    detector = GpuDetector(spec.local_world_size)
    detector.is_cuda_in_doubt = not cuda.passed_count
    findings = detector.update(readings)
    policy = spec.rendezvous.health or HealthPolicy()
    for finding in findings:
        if policy.action_for(finding) >= FaultAction.SOFT_QUARANTINE:
            yield _error(finding.text, "reset the GPU (nvidia-smi -r); replace it if this recurs")
        else:
            yield _warning(finding.text, "see nvidia-smi -q")
    for gpu in readings:
        used, total = gpu.memory_used, gpu.memory_total
        if used and total and used > _BUSY_GPU_MEMORY_SHARE * total:
            text = f"{gpu.uuid}: {format_bytes(used)} of its memory are in use"
            yield _warning(text, "nvidia-smi shows which process holds them")
    gpus = format_count(len(readings), "GPU")
    if len(readings) < spec.local_world_size:
        text = f"{gpus} for {format_count(spec.local_world_size, 'worker')}"
        yield _warning(text, f"check CUDA_VISIBLE_DEVICES and {context.names['nproc_per_node']}")
    elif not findings:
        yield _ok(f"{gpus} without a fault")
    try:
        os.close(os.open(spec.kernel_log, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        text = f"cannot read {spec.kernel_log} ({error.strerror}), so some Xids would be missed"
        yield _warning(text, "run under elasticd's systemd unit, or set kernel.dmesg_restrict=0")


def _describe_cuda(report: CudaReport, has_gpus: bool) -> Iterator[CheckResult]:
    if finding := cuda_client.make_finding(report, expects_gpus=has_gpus):
        text, _, fix = finding.text.rpartition("; ")
        yield _error(text, fix, check="cuda")
    elif report.limitation and not report.has_no_device:
        text = f"CUDA was not fully tested: {report.limitation}"
        yield _warning(text, "this is no fault if the job itself can use the GPUs", check="cuda")
    elif report.passed_count:
        yield _ok(f"a kernel has run on {format_count(report.passed_count, 'GPU')}", check="cuda")


@_check("torch", timeout_s=_TORCH_TIMEOUT_S + 5)
def _check_torch(context: CheckContext) -> Iterator[CheckResult]:
    python, env = context.spec.entrypoint.python, context.spec.env
    argv = [python, "-c", _TORCH_INFO_CODE]
    result = subprocess.run(argv, env=env, capture_output=True, cwd="/", timeout=_TORCH_TIMEOUT_S)
    if result.returncode:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield _error(f"{python}: {last_line}", "install torch for that interpreter")
        return
    version, devices, has_distributed = json.loads(result.stdout.splitlines()[-1])
    if has_distributed:
        yield _ok(f"{version}, which sees {format_count(devices, 'GPU')}")
    else:
        yield _error(f"{version} lacks torch.distributed", "install a full build of torch")


@_check("secret")
def _check_secret(context: CheckContext) -> Iterator[CheckResult]:
    spec, names = context.spec.rendezvous, context.names
    if spec.insecure:
        text = (
            "there is no secret: anybody who can reach a node can join the job and read its state"
        )
        yield _warning(text, f"remove {names['insecure']}")
        return
    try:
        if not spec.is_standalone:
            spec = secret_file.with_secret(spec, names)
            yield _ok(f"{spec.secret_file} {_describe_fingerprint(spec.secret)}")
        elif os.path.exists(path := secret_file.user_secret_path()):
            # Without flags, doctor assumes one node. The user may still want to compare secrets.
            fingerprint = _describe_fingerprint(secret_file.read(names["secret_file"], path))
            yield _ok(f"a job of one node needs none; {path} {fingerprint}")
        else:
            yield _ok("a job of one node needs none")
    except UsageError as error:
        report = _warning if spec.is_standalone else _error
        yield report(str(error), "give every node the same private file")


def _describe_fingerprint(secret: bytes) -> str:
    digest = hashlib.sha256(b"fingerprint " + secret).hexdigest()[:8]
    return f"has the fingerprint {digest}, which must be the same on every node"


@_check("store")  # this name appears in --json output
def _check_backends(context: CheckContext) -> list[CheckResult]:
    spec = context.spec.rendezvous

    async def probe(backend: RendezvousBackend) -> CheckResult:
        try:
            value = (await backend.get_state()).value
            if value is not None:
                with contextlib.suppress(UsageError):  # the "secret" check reports this error
                    await BackendValueCodec(secret_file.with_secret(spec)).decode(value)
        except MalformedError as error:
            fix = f"use the job's secret, or another {context.names['rdzv_id']}"
            return _error(f"{backend.name} holds {error}", fix)
        except BackendError as error:
            if spec.has_embedded_backend and error.is_refused:
                return _warning(
                    str(error), "this is normal until the node that hosts it has started"
                )
            return _error(str(error), "check the endpoint and the firewall")
        finally:
            await backend.close()
        return _ok(f"{backend.name} answers")

    async def probe_all() -> list[CheckResult]:
        return await asyncio.gather(*map(probe, create_backends(spec)))

    return [_ok("a job of one node needs none")] if spec.is_standalone else asyncio.run(probe_all())


@_check("addresses")
def _check_addresses(context: CheckContext) -> list[CheckResult]:
    spec, names = context.spec.rendezvous, context.names
    host = "localhost" if spec.is_standalone else spec.local_addr
    host = host or net.find_own_host(spec.endpoints)
    if problems := list(_find_network_problems(context, host)):
        return problems
    if spec.is_standalone:
        text = f"to check a larger job, give {names['nnodes']} and {names['rdzv_endpoint']}"
        return [_ok(f"a job of one node needs none; {text}")]
    if net.is_loopback_address(host):
        return [_ok(f"only nodes on this host would reach this one, at {host}")]
    return [_ok(f"other nodes would reach this one at {host}")]


def _find_network_problems(context: CheckContext, host: str) -> Iterator[CheckResult]:
    spec, env, setting = context.spec.rendezvous, context.spec.env, context.names["local_addr"]
    if not net.is_local(host):
        yield _error(f"{host} is not an address of this node", f"set {setting} to one that is")
    has_remote_endpoint = any(not net.is_local(endpoint) for endpoint, _ in spec.endpoints)
    may_span_hosts = not spec.is_standalone and (spec.local_addr or has_remote_endpoint)
    if may_span_hosts and net.is_loopback_address(host):
        report = _error if has_remote_endpoint else _warning
        text = f"{host} is a loopback address, which nodes on other hosts cannot reach"
        yield report(text, f"remove {setting}, or give it an address on the cluster's network")
    interfaces = psutil.net_if_addrs()
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if variable not in env or env[variable].lstrip("=").startswith("^"):  # ^ excludes names
            continue
        prefixes = tuple(env[variable].lstrip("=").split(","))
        if not any(interface.startswith(prefixes) for interface in interfaces):
            text = f"{variable}={env[variable]} names no interface"
            yield _error(text, f"choose from {', '.join(interfaces)}")
    if has_remote_endpoint and "GLOO_SOCKET_IFNAME" not in env and _host_name_is_loopback():
        text = (
            "this host's name resolves to loopback or not at all, so other hosts cannot reach a "
            "gloo group that the script creates"
        )
        yield _warning(
            text, "if the script uses gloo, correct /etc/hosts or set GLOO_SOCKET_IFNAME"
        )
    for state in sorted((context.spec.sysfs / "class" / "infiniband").glob("*/ports/*/state")):
        if "ACTIVE" not in state.read_text():
            text = f"InfiniBand port {state.parents[2].name}:{state.parent.name} is down"
            yield _warning(text, "check its cable, unless the port is unused")


def _host_name_is_loopback() -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except (OSError, UnicodeError):
        return True


@_check("limits")
def _check_limits(context: CheckContext) -> list[CheckResult]:
    locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    problems = []
    if locked_bytes != resource.RLIM_INFINITY:
        text = f"locked memory is limited to {format_bytes(locked_bytes)}; InfiniBand needs more"
        problems.append(_warning(text, "run ulimit -l unlimited, or use elasticd's systemd unit"))
    if 0 <= open_files < _MIN_OPEN_FILES:
        text = f"a process may open {open_files} files; a large job needs more"
        fix = f"run ulimit -n {_MIN_OPEN_FILES}, or use elasticd's systemd unit"
        problems.append(_warning(text, fix))
    if _logind_removes_ipc(context.etc_dir, context.uid):
        text = "logind's RemoveIPC is on: a logout deletes NCCL's and data loaders' shared memory"
        problems.append(_warning(text, "set RemoveIPC=no in logind.conf, or run as a system user"))
    return problems or [_ok(f"unlimited locked memory, and {open_files} open files")]


def _logind_removes_ipc(etc: Path, uid: int) -> bool:
    """RemoveIPC is on by default, and does not apply to root and system users."""
    files = [etc / "systemd/logind.conf", *sorted(etc.glob("systemd/logind.conf.d/*.conf"))]
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        if uid < _FIRST_REGULAR_UID or not settings.read(files):
            return False
    return settings.get("Login", "RemoveIPC", fallback="yes").lower() in ("yes", "true", "1", "on")


@_check("memory")
def _check_memory(context: CheckContext) -> Iterator[CheckResult]:
    free = free_bytes(context.spec.sysfs)
    text = (
        f"{format_bytes(free)} are available for snapshots, enough for a state of "
        f"{format_bytes(free / _SNAPSHOT_COPIES)}"
    )
    if free < _MIN_FREE_BYTES:
        yield _warning(text, "free some memory, or raise the cgroup's limit")
    else:
        yield _ok(text)
    with contextlib.suppress(OSError):
        if (shared := psutil.disk_usage("/dev/shm").free) < _MIN_FREE_BYTES:
            text = (
                f"/dev/shm has only {format_bytes(shared)} free, and NCCL and data loaders use it"
            )
            yield _warning(text, "in a container, use --shm-size or --ipc=host")


@_check("checkpoints")
def _check_checkpoint_dir(context: CheckContext) -> Iterator[CheckResult]:
    if context.checkpoint_dir is None:
        yield _warning("not checked", "name their directory with --checkpoint-dir")
        return
    wanted = context.checkpoint_dir.absolute()
    directory = next(path for path in (wanted, *wanted.parents) if path.exists()).resolve()
    try:
        _try_commit(directory)
    except OSError as error:
        text = f"cannot write, sync and rename in {directory} ({error.strerror})"
        yield _error(text, "correct its permissions, or choose another directory")
        return
    file_system = _file_system_type(directory)
    free = psutil.disk_usage(str(directory)).free
    text = f"{directory} is on {file_system}, with {format_bytes(free)} free"
    if file_system == "tmpfs" or free < _MIN_FREE_BYTES:
        yield _warning(text, "choose a disk with enough free space")
    elif file_system in _LOCAL_FILE_SYSTEMS and not context.spec.rendezvous.is_standalone:
        yield _warning(text, "choose storage that all nodes share")
    else:
        yield _ok(text)


def _try_commit(directory: Path) -> None:
    """Performs the file operations that commit a checkpoint."""
    with tempfile.TemporaryDirectory(dir=directory, prefix=".doctor-") as scratch:
        staging = Path(scratch, "staging")
        staging.mkdir()
        with (staging / "file").open("wb", buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
        staging.rename(Path(scratch, "committed"))


def _file_system_type(directory: Path) -> str:
    # Of several mounts at one point, the last one hides the others.
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    paths = map(str, (directory, *directory.parents))
    return next((types[path] for path in paths if path in types), "unknown")


@_check("variables")
def _check_variables(context: CheckContext) -> list[CheckResult]:
    risks = (env_vars.find_risk(name, value) for name, value in context.spec.env.items())
    warnings = [_warning(risk.text, risk.fix) for risk in risks if risk]
    return warnings or [_ok("no risky NCCL or CUDA setting")]
