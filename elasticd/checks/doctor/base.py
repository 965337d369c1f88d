"""What a check receives, and what it returns."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from elasticd.agent.spec import JobSpec
from elasticd.config.model import DaemonConfig
from elasticd.config.settings import FLAG_NAMES

LOW_FREE_BYTES = 1 << 30  # less free memory or disk space than this gets a warning


class CheckResult(Struct, frozen=True):
    check: str  # if it is empty, the result is listed under the name of the check that yields it
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str | None = field(name="mend", default=None)

    @classmethod
    def ok(cls, text: str, check: str = "") -> "CheckResult":
        return cls(check, "ok", text)

    @classmethod
    def warning(cls, text: str, fix: str, check: str = "") -> "CheckResult":
        return cls(check, "warning", text, fix)

    @classmethod
    def error(cls, text: str, fix: str, check: str = "") -> "CheckResult":
        return cls(check, "error", text, fix)


class CheckContext(Struct, frozen=True):
    spec: JobSpec
    checkpoint_dir: Path | None
    etc_dir: Path = Path("/etc")
    uid: int = field(default_factory=os.getuid)
    names: Mapping[str, str] = field(default_factory=lambda: FLAG_NAMES)  # see DaemonConfig
    daemon: DaemonConfig | None = None  # the settings beside the job's, if they are known
    proc_dir: Path = Path("/proc")
    dev_dir: Path = Path("/dev")

    def process_bits(self, pid: str, name: str) -> int:
        """Returns a bit mask of /proc/PID/status, or 0 if it cannot be read."""
        with contextlib.suppress(OSError):
            status = (self.proc_dir / pid / "status").read_text(errors="replace")
            if found := re.search(rf"(?m)^{name}:\s*([0-9a-f]+)$", status):
                return int(found[1], 16)
        return 0
