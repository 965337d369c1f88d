"""Warns when a worker has started another launcher, as a wrapper script may do.

The job is not ended, because the launcher may be one that works, such as an evaluation's.
"""

import asyncio
import contextlib
import logging

import psutil

from elasticd.agent.aio import run_in_thread
from elasticd.config.external_launchers.detection import find_launch
from elasticd.config.external_launchers.refusal import format_command
from elasticd.config.external_launchers.translation import translate
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

_FIRST_PERIOD_S = 2.0
_MAX_PERIOD_S = 60.0
_SCAN_TIMEOUT_S = 30.0
_MAX_COMMAND_CHARS = 4000


async def warn_of_nested_launcher() -> None:
    """Looks at growing intervals, and returns after the first warning."""
    period_s = _FIRST_PERIOD_S
    # After a timeout, further scans would each leave a blocked thread behind.
    with contextlib.suppress(TimeoutError, psutil.Error):
        while True:
            await asyncio.sleep(period_s)
            if warning := await run_in_thread(_scan, _SCAN_TIMEOUT_S, "looking for launchers"):
                log.warning("%s", escape_controls(warning))
                return
            period_s = min(period_s * 1.5, _MAX_PERIOD_S)


def _scan() -> str | None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            launch = find_launch(process.cmdline(), search_path="")
            env = process.environ() if launch else {}
            # The operator's self-test and hook have no rank, and may use any launcher.
            if not launch or "ELASTICD_GENERATION" not in env or "LOCAL_RANK" not in env:
                continue
            if translation := translate(launch, env, has_count=False):
                command = format_command(launch, translation)[:_MAX_COMMAND_CHARS]
                return (
                    f"a worker has started `{launch.kind.value}` (pid {process.pid}). elasticd "
                    "cannot supervise its ranks, and they may hang while they connect. Run the "
                    f"wrapper without elasticd, with this in place of that launcher: {command}"
                )
    return None
