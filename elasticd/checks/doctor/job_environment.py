"""Checks the job's torch, and its NCCL and CUDA variables."""

import json
import subprocess
from collections.abc import Iterator

from elasticd.agent.spec import WorkerStoreServer
from elasticd.checks import env_vars
from elasticd.checks.doctor.base import CheckContext, CheckResult
from elasticd.config import interpreter
from elasticd.text import format_count

TORCH_TIMEOUT_S = 295.0
_OLDEST_SUPPORTED_TORCH = (2, 8)
_TORCH_INFO_CODE = """
import json, torch, torch.distributed as dist
print(json.dumps([torch.__version__, torch.cuda.device_count(), dist.is_available()]))
"""


def check_torch(context: CheckContext) -> Iterator[CheckResult]:
    python, env = context.spec.entrypoint.python, context.spec.env
    argv = [python, "-c", _TORCH_INFO_CODE]
    result = subprocess.run(argv, env=env, capture_output=True, cwd="/", timeout=TORCH_TIMEOUT_S)
    if result.returncode:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield CheckResult.error(f"{python}: {last_line}", "install torch for that interpreter")
        return
    version, devices, has_distributed = json.loads(result.stdout.splitlines()[-1])
    if has_distributed:
        yield CheckResult.ok(f"{version}, which sees {format_count(devices, 'GPU')}")
        yield from _find_version_problems(context, version)
    else:
        yield CheckResult.error(
            f"{version} lacks torch.distributed", "install a full build of torch"
        )


def _find_version_problems(context: CheckContext, version: str) -> Iterator[CheckResult]:
    release = interpreter.parse_release(version)
    needed = interpreter.choose_store_server(release)
    # elasticd reads the version only for a job that names its interpreter.
    if needed not in (WorkerStoreServer.AGENT_TORCH, context.spec.entrypoint.store_server):
        text = f"{version} does not fit the TCPStore of elasticd's own torch"
        fix = f"name the job's interpreter with {context.names['python']}"
        is_too_old = needed is WorkerStoreServer.RANK_0
        yield (CheckResult.error if is_too_old else CheckResult.warning)(text, fix)
    elif release and release < _OLDEST_SUPPORTED_TORCH:
        text = f"{version} can be launched and restarted, but is too old for elasticd.trainer"
        yield CheckResult.warning(text, "install torch 2.8 or later to use snapshots")


def check_variables(context: CheckContext) -> list[CheckResult]:
    risks = (env_vars.find_risk(name, value) for name, value in context.spec.env.items())
    warnings = [CheckResult.warning(risk.text, risk.fix) for risk in risks if risk]
    return warnings or [CheckResult.ok("no risky NCCL or CUDA setting")]
