"""Runs the agent's CUDA and NVML helper processes for `elasticctl doctor`, under deadlines."""

import json
import subprocess
from collections.abc import Mapping
from typing import Any

from elasticd.agent.health import cuda_client
from elasticd.agent.health.cuda_kernel import CudaReport
from elasticd.agent.process.environment import helper_argv

_NVML_TIMEOUT_S = 20.0


def run_cuda_test(env: Mapping[str, str]) -> CudaReport:
    argv = cuda_client.helper_argv()
    return cuda_client.parse_report(*_run_helper(argv, env, cuda_client.TIMEOUT_S))


def dump_nvml(env: Mapping[str, str], cuda_order: list[str]) -> Any:
    argv = [*helper_argv("elasticd.agent.health.nvml_dump"), *cuda_order]
    output, status = _run_helper(argv, env, _NVML_TIMEOUT_S)
    if status is None:
        return {"problem": f"no answer in {_NVML_TIMEOUT_S:.0f} s"}
    return json.loads(output) if output else {"problem": "it crashed"}


def _run_helper(
    argv: list[str], env: Mapping[str, str], timeout_s: float
) -> tuple[str, int | None]:
    """Returns the helper's output, and its exit status or None if it did not exit in time."""
    process = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        output, _ = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired as expired:
        process.kill()  # do not wait for it: a process that is stuck in the driver can survive this
        return (expired.output or b"").decode(errors="replace"), None
    return output.decode(errors="replace"), process.returncode
