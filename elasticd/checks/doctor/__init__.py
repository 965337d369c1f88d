"""`elasticctl doctor`: checks whether this node is ready to run a job.

To add a check, write a function that takes a `CheckContext` and yields a `CheckResult` for each
thing that it finds, and list it in `_CHECKS`, whose order is that of the output. Each check runs
in a thread of its own with a deadline, so it may block. A check that does not apply to this node
yields nothing.
"""

import asyncio
import subprocess
from collections.abc import Callable, Iterable
from typing import NamedTuple

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model import replace
from elasticd.agent.health import cuda_client
from elasticd.checks.doctor import (
    gpus,
    job_environment,
    limits,
    memory,
    network,
    platforms,
    rendezvous,
    service,
    storage,
)
from elasticd.checks.doctor.base import CheckContext, CheckResult

__all__ = ["CheckContext", "CheckResult", "run_checks"]

_CHECK_TIMEOUT_S = 30.0


class _Check(NamedTuple):
    function: Callable[[CheckContext], Iterable[CheckResult]]
    timeout_s: float = _CHECK_TIMEOUT_S


# The names appear in the output of --json.
_CHECKS = {
    "gpus": _Check(gpus.check_gpus, cuda_client.TIMEOUT_S + _CHECK_TIMEOUT_S),
    "torch": _Check(job_environment.check_torch, job_environment.TORCH_TIMEOUT_S + 5),
    "secret": _Check(rendezvous.check_secret),
    "store": _Check(rendezvous.check_backends),
    "addresses": _Check(network.check_addresses),
    "limits": _Check(limits.check_limits),
    "stacks": _Check(limits.check_tracing),
    "memory": _Check(memory.check_memory),
    "checkpoints": _Check(storage.check_checkpoint_dir),
    "variables": _Check(job_environment.check_variables),
    "service": _Check(service.check_installed_units),
    "container": _Check(platforms.check_init_process),
    "pod": _Check(platforms.check_pod),
    "slurm": _Check(platforms.check_slurm),
}


def run_checks(context: CheckContext, only: str | None = None) -> list[CheckResult]:
    """Runs all checks concurrently, or only the one with the given name."""

    async def run(name: str) -> list[CheckResult]:
        function, timeout_s = _CHECKS[name]
        try:
            results = await run_in_thread(lambda: list(function(context)), timeout_s, "the check")
        except (OSError, subprocess.SubprocessError) as error:
            fix = "look for a stuck driver, file system or name server"
            results = [CheckResult.error(str(error), fix)]
        return [replace(result, check=result.check or name) for result in results]

    async def run_all() -> list[list[CheckResult]]:
        return await asyncio.gather(*map(run, [only] if only else _CHECKS))

    return [result for results in asyncio.run(run_all()) for result in results]
