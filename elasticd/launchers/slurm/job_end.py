"""Acts on the Slurm job after the agents have finished: requeues it, or frees its nodes.

One node does that for the job: the last leader, if there is one.
"""

import asyncio
import logging
import signal
from collections.abc import Callable, Mapping

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model.cluster_state import ClusterState
from elasticd.agent.core.model.job import JobState
from elasticd.agent.view import AgentView
from elasticd.launchers.slurm import scontrol

log = logging.getLogger(__name__)

_MAX_COMMANDS = 4  # that the leader runs
_LEADER_TIMEOUT_S = _MAX_COMMANDS * scontrol.TIMEOUT_S
_REQUEUE_WAIT_S = _LEADER_TIMEOUT_S + 30
_POLL_S = 0.05
# As status:signal. Slurm kills the batch shell and srun together, and the shell may see srun die.
_KILLED_EXIT_CODES = ("0:9", "137:0")


async def finish(
    env: Mapping[str, str], view: AgentView, may_requeue: bool, has_had_sigterm: Callable[[], bool]
) -> None:
    cluster = view.cluster_state
    result = cluster.job.result if cluster else None
    may_requeue = may_requeue and (result is None or result.state is JobState.STOPPED)
    was_warned = view.leave_signal == signal.SIGUSR1
    if cluster and result and cluster.leader == view.me:
        _log_quarantined_nodes(cluster)
        if _has_lost_nodes(env, cluster) or (may_requeue and view.leave_signal):
            await _conclude(env, may_requeue, was_warned)
    elif may_requeue and was_warned:
        await _wait_for_requeue(has_had_sigterm)
    elif may_requeue and view.leave_signal and not result and env.get("SLURM_NODEID") == "1":
        # The batch host, which is node 0, may have been set down and have left no majority.
        await _conclude(env, may_requeue, was_warned)


def _log_quarantined_nodes(cluster: ClusterState) -> None:
    if machines := sorted(cluster.quarantined_machines):
        log.warning("keep the quarantined nodes out with: --exclude=%s", ",".join(machines))


def _has_lost_nodes(env: Mapping[str, str], cluster: ClusterState) -> bool:
    present_nodes = sum(not member.lost_reason for member in cluster.members)
    step_nodes = env.get("SLURM_STEP_NUM_NODES", "")
    return step_nodes.isdecimal() and present_nodes < int(step_nodes)


async def _conclude(env: Mapping[str, str], may_requeue: bool, was_warned: bool) -> None:
    try:
        await run_in_thread(
            lambda: _requeue_or_release(env, may_requeue, was_warned),
            _LEADER_TIMEOUT_S,
            "waiting for Slurm",
        )
    except (scontrol.SlurmCommandError, TimeoutError) as error:
        outcome = "is not requeued" if may_requeue else "may keep its nodes if srun has died"
        log.warning("job %s %s: %s", scontrol.job_reference(env), outcome, error)


async def _wait_for_requeue(has_had_sigterm: Callable[[], bool]) -> None:
    """Waits for the SIGTERM with which Slurm begins the requeue.

    With KillOnBadExit=1, srun kills all tasks once one has exited with status 75. That would
    include the leader, which may not have requeued the job yet.
    """
    log.info("waiting up to %.0f s for the leader to requeue the job", _REQUEUE_WAIT_S)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _REQUEUE_WAIT_S
    while not has_had_sigterm() and loop.time() < deadline:
        await asyncio.sleep(_POLL_S)


def _requeue_or_release(env: Mapping[str, str], may_requeue: bool, was_warned: bool) -> None:
    reference = scontrol.job_reference(env)
    job = scontrol.show(env, "job", reference)[0]
    is_running = job.get("JobState") == "RUNNING"
    # A save that began at the warning may have lasted beyond the time limit.
    is_out_of_time = was_warned and (is_running or job.get("Reason") == "TimeLimit")
    if may_requeue and (is_out_of_time or _has_failed_with_batch_host(env, job)):
        scontrol.run(env, "scontrol", "requeue", reference)
        log.info("requeued job %s", reference)
    elif is_running and _is_batch_host_down(env, job) and _is_last_step(env, reference):
        # No batch script is left to end the job, which would hold its nodes until its time limit.
        log.warning(
            "cancelling job %s, since its batch host %s is down", reference, job["BatchHost"]
        )
        scontrol.run(env, "scancel", reference)
    elif may_requeue and was_warned:
        log.warning("job %s is not requeued: Slurm is already ending it", reference)


def _has_failed_with_batch_host(env: Mapping[str, str], job: scontrol.SlurmRecord) -> bool:
    """Returns whether Slurm has killed the batch script because its node was set down.

    Slurm requeues a job after a node's failure only if the job does not have --no-kill.
    """
    return job.get("ExitCode") in _KILLED_EXIT_CODES and _is_batch_host_down(env, job)


def _is_batch_host_down(env: Mapping[str, str], job: scontrol.SlurmRecord) -> bool:
    if job.get("BatchFlag", "0") == "0" or "BatchHost" not in job:
        return False
    return scontrol.show(env, "node", job["BatchHost"])[0].get("State", "").startswith("DOWN")


def _is_last_step(env: Mapping[str, str], reference: str) -> bool:
    """Returns whether the job runs no step of the user's other than this one."""
    steps = scontrol.show(env, "step", reference)
    step_ids = {step.get("StepId", "").rpartition(".")[2] for step in steps}
    return step_ids <= {"batch", "extern", env.get("SLURM_STEP_ID")}
