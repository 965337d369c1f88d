"""`elasticd run`: one job, until it ends."""

import asyncio
import contextlib
import json
import signal
from pathlib import Path

from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.record import JobState, Verdict
from elasticd.agent.offload import unix_time
from elasticd.config import Config
from elasticd.daemon import Daemon


def run(config: Config) -> int:
    """Returns the exit status."""
    with contextlib.closing(Daemon(config)) as daemon:
        verdict = asyncio.run(_supervise(daemon))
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


def _write_error_file(path: Path, evidence: str) -> None:
    """A platform that wraps torchrun reads the root cause from here."""
    extra = {"py_callstack": evidence, "timestamp": str(int(unix_time()))}
    message = {"message": evidence.partition("\n")[0], "extraInfo": extra}
    with contextlib.suppress(OSError):
        path.write_text(json.dumps({"message": message}))
