"""`elasticd run`: supervises one job in the foreground until it ends."""

import asyncio
import contextlib
import json
import signal
from pathlib import Path

from elasticd.agent.aio import unix_time
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.model.job import JobResult, JobState
from elasticd.config.model import DaemonConfig
from elasticd.daemon.daemon import Daemon
from elasticd.launchers.base import Launcher


def run_job(config: DaemonConfig, launcher: Launcher) -> int:
    """Runs the job, and returns the exit status."""
    with contextlib.closing(Daemon(config, launcher)) as daemon:
        result = asyncio.run(_supervise(daemon))
    error_file = config.job.env.get("TORCHELASTIC_ERROR_FILE")
    if error_file and result.state is JobState.FAILED:
        incident = daemon.console.last_incident
        _write_error_file(Path(error_file), incident["evidence"] if incident else result.reason)
    return result.exit_status


async def _supervise(daemon: Daemon) -> JobResult:
    spec = daemon.config.job
    for name in {*spec.stop_signals, "SIGUSR1"}:  # schedulers announce preemption with SIGUSR1
        number = signal.Signals[name]
        if number is signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # elasticd runs under nohup
        asyncio.get_running_loop().add_signal_handler(
            number, lambda request: daemon.agent.emit(request), StopRequested(number)
        )
    async with daemon.serve_interfaces():
        daemon.create_agent(daemon.config)
        result = await daemon.run_agent()
        await daemon.launcher.on_exit(daemon.config, daemon.agent.view())
        return result


def _write_error_file(path: Path, evidence: str) -> None:
    """Writes the root cause in torchelastic's format, for platforms that wrap torchrun."""
    extra = {"py_callstack": evidence, "timestamp": str(int(unix_time()))}
    message = {"message": evidence.partition("\n")[0], "extraInfo": extra}
    with contextlib.suppress(OSError):
        path.write_text(json.dumps({"message": message}))
