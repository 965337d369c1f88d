"""Runs Slurm's commands. Each call is a request to the cluster's one controller, so make few."""

import re
import signal
import subprocess
from collections.abc import Mapping

from elasticd.errors import UsageError

TIMEOUT_S = 30.0
# Slurm signals every process of a step, including a command that is waiting for its answer.
_BLOCKED_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Slurm shows a flag in place of RUNNING. SIGNALING is set just before a warning or a preemption.
_RUNNING_STATES = ("RUNNING", "SIGNALING", "RESIZING", "STOPPED", "SUSPENDED")

SlurmRecord = Mapping[str, str]


class SlurmCommandError(UsageError):
    """A command could not be run, or has failed."""


def job_reference(env: Mapping[str, str]) -> str:
    """Returns the text by which Slurm's commands select this job and no other.

    One task of a job array has the array's own id, which selects all of its tasks. The array's
    variables are used only then, because a job that a task submits inherits them.
    """
    job_id = env["SLURM_JOB_ID"]
    if env.get("SLURM_ARRAY_JOB_ID") == job_id and "SLURM_ARRAY_TASK_ID" in env:
        return f"{job_id}_{env['SLURM_ARRAY_TASK_ID']}"
    return job_id


def is_running(job: SlurmRecord) -> bool:
    """Returns whether Slurm has not begun to end the job."""
    return job.get("JobState") in _RUNNING_STATES


def show(env: Mapping[str, str], kind: str, name: str) -> list[SlurmRecord]:
    """Returns the fields of each record that `scontrol show` prints. Times are Unix seconds."""
    output = run({**env, "SLURM_TIME_FORMAT": "%s"}, "scontrol", "--oneliner", "show", kind, name)
    # The first of two equal names counts, since a comment or a path may look like a field.
    records = [
        dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in output.splitlines()
    ]
    if not any(records):
        raise SlurmCommandError(f"scontrol knows no {kind} {name}: {output.strip()}")
    return [record for record in records if record]


def run(env: Mapping[str, str], *argv: str) -> str:
    """Returns the command's output."""
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
    try:
        result = subprocess.run(
            argv, env=env, capture_output=True, errors="replace", timeout=TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmCommandError(f"cannot run {' '.join(argv)} ({error})") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
    if result.returncode:
        problem = (result.stderr or result.stdout).strip()
        raise SlurmCommandError(f"{' '.join(argv)} failed: {problem}")
    return result.stdout
