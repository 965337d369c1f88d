"""Works out how long after a stop signal Slurm sends SIGKILL.

When Slurm ends a job, it sends SIGTERM, and SIGKILL after KillWait. Two signals come earlier, while
the job is still running: the warning that `--signal` asks for, and the SIGTERM at the start of a
preemption's GraceTime. Slurm then ends the job at its EndTime, or up to 30 s later. The job's state
therefore tells these cases apart, and the signal does not.
"""

import asyncio
import logging
import re
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from elasticd.agent.aio import run_in_thread, unix_time
from elasticd.launchers.slurm import scontrol

log = logging.getLogger(__name__)

_DEFAULT_KILL_WAIT_S = 30.0
_MIN_KILL_WAIT_S = 5.0  # slurmd waits this long even if KillWait is less
_DEFAULT_CONFIG = "/etc/slurm/slurm.conf"
_MAX_INCLUDE_DEPTH = 4
# All nodes get the signal at once. They ask the controller in turn, this far apart.
_QUERY_SPACING_S = 0.005
# A controller may limit a user to a burst of 30 requests, and the requeue needs some of them.
_MAX_QUERIES_AT_WARNING = 16


async def find_time_left_s(env: Mapping[str, str], signal_number: int) -> float | None:
    """Returns the seconds from the time of this call, or None if there is no known limit.

    A guess could be too low, and would then end a save that Slurm leaves time for.
    """
    signalled_at = unix_time()
    node_id = int(text) if (text := env.get("SLURM_NODEID", "")).isdecimal() else 0
    may_skip_query = signal_number == signal.SIGUSR1 and node_id >= _MAX_QUERIES_AT_WARNING
    known_job = _job_at_start(env, signalled_at) if may_skip_query else None

    def query() -> float | None:
        job = known_job or scontrol.show(env, "job", scontrol.job_reference(env))[0]
        # Reading slurm.conf on this node costs the controller nothing.
        config = "\n".join(read_config(Path(env.get("SLURM_CONF", _DEFAULT_CONFIG))))
        return time_left_s(job, config, signalled_at)

    if not known_job:
        await asyncio.sleep(node_id * _QUERY_SPACING_S)
    try:
        return await run_in_thread(query, scontrol.TIMEOUT_S, "asking Slurm when the job ends")
    except (scontrol.SlurmCommandError, TimeoutError) as error:
        if node_id == 0:
            log.warning("Slurm has not said how much time is left: %s", error)
        return None


def _job_at_start(env: Mapping[str, str], now: float) -> scontrol.SlurmRecord | None:
    """Returns the time limit that Slurm 23.02 and later give a task, unless it has passed."""
    end_time = env.get("SLURM_JOB_END_TIME", "")
    is_ahead = end_time.isdecimal() and int(end_time) > now
    return {"JobState": "RUNNING", "EndTime": end_time} if is_ahead else None


def time_left_s(job: scontrol.SlurmRecord, config: str, signalled_at: float) -> float | None:
    """Returns the least time that Slurm allows a job in this state, counted from the signal."""
    values = re.findall(r'(?i)\bKillWait\s*=\s*"?(\d{1,6})', config)
    kill_wait_s = max(float(values[-1]), _MIN_KILL_WAIT_S) if values else _DEFAULT_KILL_WAIT_S
    if not scontrol.is_running(job):
        return kill_wait_s
    may_overrun = re.search(r'(?i)\bOverTimeLimit\s*=\s*"?[1-9IU]', config) is not None
    is_preempted = job.get("PreemptTime", "").isdecimal()
    # Slurm shows no EndTime for a job without a time limit, even during a preemption.
    if not job.get("EndTime", "").isdecimal() or (may_overrun and not is_preempted):
        return None
    return max(0.0, int(job["EndTime"]) - signalled_at) + kill_wait_s


def read_config(path: Path, depth: int = 0) -> Iterator[str]:
    """Yields the lines of a config file and of those that it includes, without comments."""
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        text = line.partition("#")[0]
        if (included := re.match(r"(?i)\s*include\s+(\S+)", text)) and depth < _MAX_INCLUDE_DEPTH:
            yield from read_config(path.parent / included[1], depth + 1)
        else:
            yield text
