"""Keeps the digest of the job's script current while a node is joining.

The script may be edited while the job runs. A digest from the agent's start would then differ
from that of a later node, although both nodes would run the same file.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

from elasticd.agent.aio import run_in_thread

_READ_TIMEOUT_S = 600.0
_MAX_BYTES = 64 << 20


class ScriptDigestRefresher:
    def __init__(self, script: Path, min_interval_s: float, on_read: Callable[[str], None]) -> None:
        self._script = script
        self._min_interval_s = min_interval_s
        self._on_read = on_read
        self._read_task: asyncio.Task[None] | None = None

    def refresh(self) -> None:
        """Reads the script in the background, at most once in each interval."""
        if self._read_task is None or self._read_task.done():
            self._read_task = asyncio.create_task(self._refresh())

    def close(self) -> None:
        if self._read_task:
            self._read_task.cancel()

    async def _refresh(self) -> None:
        # An editor may be replacing the file just now. The last digest stays until the next read.
        with contextlib.suppress(OSError):
            self._on_read(await read_digest(self._script, _READ_TIMEOUT_S))
        await asyncio.sleep(self._min_interval_s)


async def read_digest(script: Path, timeout_s: float) -> str:
    return await run_in_thread(lambda: compute_digest(script), timeout_s, "reading the script")


def compute_digest(script: Path) -> str:
    """Returns the digest of a script, or of the `__main__.py` in a directory. Blocks."""
    path = script / "__main__.py" if script.is_dir() else script
    if not path.is_file():  # reading a pipe would take the script away from the workers
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES)
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]
