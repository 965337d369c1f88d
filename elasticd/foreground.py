"""`elasticd run`: one job, until it ends."""

import asyncio
import contextlib
import json
import logging
import signal
from pathlib import Path

from elasticd import slurm
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.record import JobState, Verdict
from elasticd.agent.offload import unix_time
from elasticd.config import Config
from elasticd.daemon import Daemon

log = logging.getLogger(__name__)


def run(config: Config) -> int:
    """Returns the exit status."""
    with contextlib.closing(Daemon(config)) as daemon:
        verdict = asyncio.run(_supervise(daemon))
        if config.job.is_under_slurm:
            _leave_slurm(daemon)
    error_file = config.job.env.get("TORCHELASTIC_ERROR_FILE")
    if error_file and verdict.state is JobState.FAILED:
        evidence = daemon.voice.last.get("incident", {}).get("evidence", verdict.reason)
        _write_error_file(Path(error_file), evidence)
    return verdict.exit_status


async def _supervise(daemon: Daemon) -> Verdict:
    spec = daemon.config.job
    for name in {*spec.stop_signals, "SIGUSR1"}:  # schedulers warn of preemption with that
        number = signal.Signals[name]
        if number is signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # under nohup
        asyncio.get_running_loop().add_signal_handler(
            number, lambda request: daemon.engine.emit(request), StopRequested(number)
        )
    async with daemon.faces():
        daemon.engage(daemon.config)
        return await daemon.supervise()


def _leave_slurm(daemon: Daemon) -> None:
    """The last leader speaks for the job. scancel sends SIGTERM, and must not be undone."""
    node, config = daemon.engine.node, daemon.config
    record = node.record
    if not (record and record.job.verdict and record.leader == node.policy.me):
        return
    if names := [member.peer.name for member in record.members if member.quarantine]:
        log.warning("keep the quarantined nodes out with: --exclude=%s", ",".join(names))
    is_stopped = record.job.verdict.state is JobState.STOPPED
    if config.requeue and is_stopped and node.leaving and "SIGUSR1" in node.leaving.reason:
        slurm.requeue(config.job.env)


def _write_error_file(path: Path, evidence: str) -> None:
    """A platform that wraps torchrun reads the root cause from here."""
    extra = {"py_callstack": evidence, "timestamp": str(int(unix_time()))}
    message = {"message": evidence.partition("\n")[0], "extraInfo": extra}
    with contextlib.suppress(OSError):
        path.write_text(json.dumps({"message": message}))
