"""Checks what a container, a Kubernetes pod or a Slurm job needs for a stop to save."""

import asyncio
import contextlib
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping

from elasticd.agent import net
from elasticd.agent.kubernetes.client import PODS, ApiError, KubernetesClient
from elasticd.agent.kubernetes.pod import find_pod_identity
from elasticd.agent.kubernetes.service_account import ServiceAccountError, find_service_account
from elasticd.checks.doctor.base import CheckContext, CheckResult

_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_DEFAULT_POD_GRACE_S = 30
_QUERY_TIMEOUT_S = 10.0


def check_init_process(context: CheckContext) -> Iterator[CheckResult]:
    """Warns of a shell as PID 1. The kernel drops a signal for which PID 1 has no handler."""
    if "SLURM_JOB_ID" in context.spec.env:  # Slurm signals the tasks itself
        return
    with contextlib.suppress(OSError):
        program = (context.proc_dir / "1/exe").readlink().name
        is_handled = context.process_bits("1", "SigCgt") >> (signal.SIGTERM - 1) & 1
        if program in _SHELLS and not is_handled:
            text = f"PID 1 is {program}, which does not pass SIGTERM on, so a stop would not save"
            yield CheckResult.warning(text, "start the agent with: exec elasticd run ...")


def check_pod(context: CheckContext) -> Iterator[CheckResult]:
    env, daemon = context.spec.env, context.daemon
    # Where Slurm's nodes are pods, it is Slurm that stops the job.
    if "KUBERNETES_SERVICE_HOST" not in env or "SLURM_JOB_ID" in env:
        return
    pod = find_pod_identity(env)
    grace_s = asyncio.run(_read_grace_period_s(env, pod.name))
    if grace_s is None and daemon:
        grace_s = daemon.grace_period_s
    if daemon or grace_s is not None:
        yield _describe_grace_period(grace_s, context.names["grace_period"])
    else:
        yield CheckResult.ok("to check the grace period, give the agent's options after --")
    if not (pod.node or context.spec.rendezvous.failure_domain):
        text = "the pod's node is unknown, so a new pod on a quarantined machine is not refused"
        yield CheckResult.warning(text, "set the variable NODE_NAME from the field spec.nodeName")
    if daemon and daemon.metrics_addr and net.is_loopback_address(daemon.metrics_addr[0]):
        host, port = daemon.metrics_addr
        text = f"the kubelet's probes and Prometheus cannot reach the metrics at {host}"
        yield CheckResult.warning(text, f"set {context.names['metrics_addr']} to $(POD_IP):{port}")


def check_slurm(context: CheckContext) -> Iterator[CheckResult]:
    env = context.spec.env
    if not ("SLURM_JOB_ID" in env and (scontrol := shutil.which("scontrol", path=env.get("PATH")))):
        return
    argv = [scontrol, "show", "config"]
    result = subprocess.run(
        argv, env=env, capture_output=True, errors="replace", timeout=_QUERY_TIMEOUT_S
    )
    if kill_wait := re.search(r"(?m)^KillWait\s*=\s*(\d+)", result.stdout):
        yield CheckResult.ok(
            f"a stop by scancel or the time limit has {kill_wait[1]} s to save; "
            "sbatch --signal=USR1@120 gives more before the time limit"
        )
    else:
        text = "scontrol does not answer, so a stop cannot learn its time or requeue the job"
        yield CheckResult.warning(text, "check that `scontrol show config` works on this node")


def _describe_grace_period(seconds: float | None, setting: str) -> CheckResult:
    if seconds is None:
        text = f"the grace period is unknown; Kubernetes's default is {_DEFAULT_POD_GRACE_S} s"
        fix = f"raise terminationGracePeriodSeconds, and give the same number as {setting}"
        return CheckResult.warning(text, fix)
    text = f"a stop has {seconds:g} s to finish a step and save"
    if seconds <= _DEFAULT_POD_GRACE_S:
        return CheckResult.warning(text, "for a large model, raise terminationGracePeriodSeconds")
    return CheckResult.ok(text)


async def _read_grace_period_s(env: Mapping[str, str], pod_name: str) -> float | None:
    """Returns None if this pod may not read its own object, or cannot reach the API server."""

    async def read() -> float | None:
        async with KubernetesClient(find_service_account(env)) as client:
            if not (pod_name and await client.is_allowed("get", PODS, pod_name)):
                return None
            pod = await client.get(PODS, pod_name) or {}
            seconds = pod.get("spec", {}).get("terminationGracePeriodSeconds")
            return None if seconds is None else float(seconds)

    with contextlib.suppress(ServiceAccountError, ApiError, asyncio.TimeoutError):
        return await asyncio.wait_for(read(), _QUERY_TIMEOUT_S)
    return None
