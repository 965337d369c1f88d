"""What a check receives, and what it returns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from elasticd.agent.spec import JobSpec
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
