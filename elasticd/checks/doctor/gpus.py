"""Checks the NVIDIA driver, CUDA and the GPUs."""

import os
import shutil
from collections.abc import Iterator

import msgspec

from elasticd.agent.core.model.faults import FaultAction, HealthPolicy
from elasticd.agent.health import cuda_client
from elasticd.agent.health.cuda_kernel import CudaReport
from elasticd.agent.health.gpus import GpuDetector, GpuReading
from elasticd.agent.snapshots.memory_budget import format_bytes
from elasticd.checks.doctor import gpu_helpers
from elasticd.checks.doctor.base import CheckContext, CheckResult
from elasticd.text import format_count

_BUSY_GPU_MEMORY_SHARE = 0.1


def check_gpus(context: CheckContext) -> Iterator[CheckResult]:
    node_problems = list(_find_device_node_problems(context))  # before CUDA may create the nodes
    spec = context.spec
    cuda = gpu_helpers.run_cuda_test(spec.env)
    dump = gpu_helpers.dump_nvml(spec.env, cuda.uuids)
    if dump.get("is_absent"):
        yield CheckResult.warning(
            "there is no NVIDIA driver", "install one to use GPUs", check="driver"
        )
        return
    yield from node_problems
    if "problem" in dump:
        text = f"NVML cannot list the GPUs ({dump['problem']})"
        yield CheckResult.error(text, "reload the driver, or reboot", check="driver")
        return
    yield CheckResult.ok(f"version {dump['driver'] or 'unknown'}", check="driver")
    readings = msgspec.convert(dump["readings"], list[GpuReading])
    yield from _describe_cuda(cuda, has_gpus=bool(readings))
    detector = GpuDetector(spec.local_world_size)
    detector.is_cuda_in_doubt = not cuda.passed_count
    findings = detector.update(readings)
    policy = spec.rendezvous.health or HealthPolicy()
    for finding in findings:
        if policy.action_for(finding) >= FaultAction.SOFT_QUARANTINE:
            yield CheckResult.error(
                finding.text, "reset the GPU (nvidia-smi -r); replace it if this recurs"
            )
        else:
            yield CheckResult.warning(finding.text, "see nvidia-smi -q")
    for gpu in readings:
        used, total = gpu.memory_used, gpu.memory_total
        if used and total and used > _BUSY_GPU_MEMORY_SHARE * total:
            text = f"{gpu.uuid}: {format_bytes(used)} of its memory are in use"
            yield CheckResult.warning(text, "nvidia-smi shows which process holds them")
    gpus = format_count(len(readings), "GPU")
    if len(readings) < spec.local_world_size:
        text = f"{gpus} for {format_count(spec.local_world_size, 'worker')}"
        yield CheckResult.warning(
            text, f"check CUDA_VISIBLE_DEVICES and {context.names['nproc_per_node']}"
        )
    elif not findings:
        yield CheckResult.ok(f"{gpus} without a fault")
    try:
        os.close(os.open(spec.kernel_log, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        text = f"cannot read {spec.kernel_log} ({error.strerror}), so some Xids would be missed"
        yield CheckResult.warning(
            text, "run under elasticd's systemd unit, or set kernel.dmesg_restrict=0"
        )


def _find_device_node_problems(context: CheckContext) -> Iterator[CheckResult]:
    if not (context.proc_dir / "driver/nvidia/gpus").is_dir():
        return
    gpus = sorted(context.dev_dir.glob("nvidia[0-9]*")) or [context.dev_dir / "nvidia0"]
    shared = [context.dev_dir / "nvidiactl", context.dev_dir / "nvidia-uvm"]
    if missing := [str(node) for node in (*shared, *gpus) if not node.exists()]:
        # CUDA runs this set-user-ID program when it needs the nodes, and so do elasticd's units.
        if shutil.which("nvidia-modprobe") and not context.process_bits("self", "NoNewPrivs"):
            return
        text = f"there is no {', '.join(missing)}, and CUDA may be unable to create it"
        fix = "install nvidia-modprobe, and run it as root at each boot, as elasticd's units do"
        yield CheckResult.warning(text, fix, check="driver")
    elif closed := [str(node) for node in shared if not os.access(node, os.R_OK | os.W_OK)]:
        fix = "add the user to the group that owns it, which is often video"
        yield CheckResult.error(f"this user may not open {closed[0]}", fix, check="driver")


def _describe_cuda(report: CudaReport, has_gpus: bool) -> Iterator[CheckResult]:
    if finding := cuda_client.make_finding(report, expects_gpus=has_gpus):
        text, _, fix = finding.text.rpartition("; ")
        yield CheckResult.error(text, fix, check="cuda")
    elif report.limitation and not report.has_no_device:
        text = f"CUDA was not fully tested: {report.limitation}"
        yield CheckResult.warning(
            text, "this is no fault if the job itself can use the GPUs", check="cuda"
        )
    elif report.passed_count:
        yield CheckResult.ok(
            f"a kernel has run on {format_count(report.passed_count, 'GPU')}", check="cuda"
        )
