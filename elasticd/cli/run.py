"""`elasticd run`: supervises one job in the foreground until it ends."""

import asyncio
import contextlib
import functools
import json
import signal
from pathlib import Path

from elasticd.agent.aio import unix_time
from elasticd.agent.core.model.job import JobResult, JobState
from elasticd.cli import startup
from elasticd.config.model import DaemonConfig
from elasticd.daemon.commands import CommandRejected
from elasticd.daemon.daemon import Daemon
from elasticd.daemon.stop_signals import handling_signals
from elasticd.launchers.base import Launcher


def run_job(config: DaemonConfig, launcher: Launcher) -> int:
    """Runs the job, and returns the exit status."""
    startup.exit_if_stopped()
    startup.keep_only(_stop_signals(config))
    with contextlib.closing(Daemon(config, launcher)) as daemon:
        result = asyncio.run(_supervise(daemon))
    error_file = config.job.env.get("TORCHELASTIC_ERROR_FILE")
    if error_file and result.state is JobState.FAILED:
        incident = daemon.console.last_incident
        _write_error_file(Path(error_file), incident["evidence"] if incident else result.reason)
    return result.exit_status


async def _supervise(daemon: Daemon) -> JobResult:
    with handling_signals(_stop_signals(daemon.config), daemon.handle_stop_signal):
        async with daemon.serve_interfaces():
            daemon.create_agent(daemon.config)
            daemon.launcher.on_start(functools.partial(_drain, daemon))
            result = await daemon.run_agent()
            await daemon.exit_timer.run(daemon.launcher.on_exit(daemon.config, daemon.agent.view()))
            await daemon.wait_for_last_scrape()
            return result


def _stop_signals(config: DaemonConfig) -> set[int]:
    names = {*config.job.stop_signals, "SIGUSR1"}  # schedulers announce preemption with SIGUSR1
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        names.discard("SIGHUP")  # elasticd runs under nohup
    return {signal.Signals[name] for name in names}


async def _drain(daemon: Daemon, reason: str) -> bool:
    try:
        await daemon.execute_command("drain", {"reason": reason, "force": True})
    except CommandRejected:
        return False
    return True


def _write_error_file(path: Path, evidence: str) -> None:
    """Writes the root cause in torchelastic's format, for platforms that wrap torchrun."""
    extra = {"py_callstack": evidence, "timestamp": str(int(unix_time()))}
    message = {"message": evidence.partition("\n")[0], "extraInfo": extra}
    with contextlib.suppress(OSError):
        path.write_text(json.dumps({"message": message}))
