"""`elasticd run`: one job, until it ends."""

import asyncio
import contextlib
import json
import logging
import signal
from pathlib import Path

from elasticd.agent.aio import unix_time
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.model.job import JobResult, JobState
from elasticd.config.model import DaemonConfig
from elasticd.daemon.daemon import Daemon
from elasticd.launchers import slurm

log = logging.getLogger(__name__)


def run_job(config: DaemonConfig) -> int:
    """Returns the exit status."""
    with contextlib.closing(Daemon(config)) as daemon:
        verdict = asyncio.run(_supervise(daemon))
        if config.job.is_under_slurm:
            _finish_slurm_job(daemon)
    error_file = config.job.env.get("TORCHELASTIC_ERROR_FILE")
    if error_file and verdict.state is JobState.FAILED:
        evidence = daemon.console.last_events.get("incident", {}).get("evidence", verdict.reason)
        _write_error_file(Path(error_file), evidence)
    return verdict.exit_status


async def _supervise(daemon: Daemon) -> JobResult:
    spec = daemon.config.job
    for name in {*spec.stop_signals, "SIGUSR1"}:  # schedulers warn of preemption with that
        number = signal.Signals[name]
        if number is signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # under nohup
        asyncio.get_running_loop().add_signal_handler(
            number, lambda request: daemon.agent.emit(request), StopRequested(number)
        )
    async with daemon.serve_interfaces():
        daemon.create_agent(daemon.config)
        return await daemon.run_agent()


def _finish_slurm_job(daemon: Daemon) -> None:
    """The last leader speaks for the job. scancel sends SIGTERM, and must not be undone."""
    node, config = daemon.agent.node, daemon.config
    record = node.cluster_state
    if not (record and record.job.result and record.leader == node.policy.me):
        return
    if names := [member.peer.name for member in record.members if member.quarantine]:
        log.warning("keep the quarantined nodes out with: --exclude=%s", ",".join(names))
    is_stopped = record.job.result.state is JobState.STOPPED
    if (
        config.requeue
        and is_stopped
        and node.leave_result
        and "SIGUSR1" in node.leave_result.reason
    ):
        slurm.requeue(config.job.env)


def _write_error_file(path: Path, evidence: str) -> None:
    """A platform that wraps torchrun reads the root cause from here."""
    extra = {"py_callstack": evidence, "timestamp": str(int(unix_time()))}
    message = {"message": evidence.partition("\n")[0], "extraInfo": extra}
    with contextlib.suppress(OSError):
        path.write_text(json.dumps({"message": message}))
