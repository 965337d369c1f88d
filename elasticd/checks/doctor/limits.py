"""Checks the resource limits, and the settings of the host that restrict a job."""

import configparser
import contextlib
import resource
from pathlib import Path

from elasticd.agent.snapshots.memory_budget import format_bytes
from elasticd.checks.doctor.base import CheckContext, CheckResult

_MIN_OPEN_FILES = 65536
_FIRST_REGULAR_UID = 1000


def check_limits(context: CheckContext) -> list[CheckResult]:
    locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    problems = []
    if locked_bytes != resource.RLIM_INFINITY:
        text = f"locked memory is limited to {format_bytes(locked_bytes)}; InfiniBand needs more"
        problems.append(
            CheckResult.warning(text, "run ulimit -l unlimited, or use elasticd's systemd unit")
        )
    if 0 <= open_files < _MIN_OPEN_FILES:
        text = f"a process may open {open_files} files; a large job needs more"
        fix = f"run ulimit -n {_MIN_OPEN_FILES}, or use elasticd's systemd unit"
        problems.append(CheckResult.warning(text, fix))
    if _logind_removes_ipc(context.etc_dir, context.uid):
        text = "logind's RemoveIPC is on: a logout deletes NCCL's and data loaders' shared memory"
        problems.append(
            CheckResult.warning(text, "set RemoveIPC=no in logind.conf, or run as a system user")
        )
    return problems or [CheckResult.ok(f"unlimited locked memory, and {open_files} open files")]


def _logind_removes_ipc(etc: Path, uid: int) -> bool:
    """RemoveIPC is on by default, and does not apply to root and system users."""
    files = [etc / "systemd/logind.conf", *sorted(etc.glob("systemd/logind.conf.d/*.conf"))]
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        if uid < _FIRST_REGULAR_UID or not settings.read(files):
            return False
    return settings.get("Login", "RemoveIPC", fallback="yes").lower() in ("yes", "true", "1", "on")
