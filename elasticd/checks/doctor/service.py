"""Checks that the installed systemd units are those of this release."""

import re
from collections.abc import Iterator
from pathlib import Path

from elasticd.checks.doctor.base import CheckContext, CheckResult

_SHIPPED_DIR = Path(__file__).parents[2] / "systemd"
_MAX_NAMED_SETTINGS = 5


def check_installed_units(context: CheckContext) -> Iterator[CheckResult]:
    pairs = [
        (shipped, installed)
        for shipped in sorted(_SHIPPED_DIR.glob("*.service"))
        if (installed := context.etc_dir / "systemd/system" / shipped.name).is_file()
    ]
    for shipped, installed in pairs:
        differing = _read_settings(shipped) ^ _read_settings(installed)
        if names := sorted({name for name, _ in differing}):
            shown = ", ".join(names[:_MAX_NAMED_SETTINGS])
            fix = "run elasticd install-service again; make your own changes with systemctl edit"
            yield CheckResult.warning(f"{installed} differs from this release's in {shown}", fix)
            return
    if pairs:
        yield CheckResult.ok("the installed units are those of this release")


def _read_settings(unit: Path) -> set[tuple[str, str]]:
    """Returns a unit's settings, without the user and the interpreter, which differ by host."""
    text = unit.read_text(errors="replace").replace("\\\n", " ")
    text = re.sub(r"(?m)^(Exec\w+=).* (serve .*)", r"\1\2", text)
    settings = re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=(.*)", text)
    return {(name, " ".join(value.split())) for name, value in settings if name != "User"}
