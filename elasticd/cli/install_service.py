"""`elasticd install-service`: puts the units, a user, a secret and a sample config in place."""

import argparse
import contextlib
import os
import pwd
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from elasticd.config import secret_file
from elasticd.errors import UsageError

_SYSTEMD_FILES_DIR = Path(__file__).parents[1] / "systemd"
_COMMAND_TIMEOUT_S = 120


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="elasticd install-service",
        description="Installs elasticd.service and elasticd@.service for this copy of elasticd, "
        "and a secret and a sample config unless they exist. It starts nothing.",
    )
    parser.add_argument("--user", help="an account to run as (default: a new one, elasticd)")
    parser.add_argument("--root", type=Path, metavar="DIR", help="only write the files, below DIR")
    args = parser.parse_args(words)
    root = args.root or Path("/")
    if args.user and not (
        re.fullmatch(r"\w[\w.-]*", args.user) and (args.root or _user_exists(args.user))
    ):
        raise UsageError(f"there is no user {args.user}: make it, or leave --user out")
    config = root / "etc/elasticd/elasticd.toml"
    files = {
        root / "etc/systemd/system" / unit.name: _render_unit(unit.read_text(), args.user)
        for unit in sorted(_SYSTEMD_FILES_DIR.glob("*.service"))
    }
    if not args.user:
        files[root / "etc/sysusers.d/elasticd.conf"] = (
            _SYSTEMD_FILES_DIR / "elasticd.sysusers"
        ).read_text()
    files[root / "etc/tmpfiles.d/elasticd.conf"] = _render_tmpfiles_conf(args.user)
    for path, text in files.items():
        _write_file(path, text, 0o644)
    if not os.path.lexists(config):
        _write_file(
            config, (_SYSTEMD_FILES_DIR / config.name).read_text(), 0o640
        )  # its `env` may hold tokens
    secret = config.with_name(secret_file.SERVICE_SECRET_NAME)
    with _reporting_write_errors(secret):
        secret_file.create(secret)
    if not args.root:
        if not args.user:
            _run_program("systemd-sysusers", "elasticd.conf")
        _run_program("systemd-tmpfiles", "--create", "elasticd.conf")
        if Path("/run/systemd/system").exists():
            _run_program("systemctl", "daemon-reload")
        _warn_if_inaccessible(args.user or "elasticd")
    print(f"for a job of several nodes, copy {secret} from one node to the others")
    print(f"next: edit {config}, then run: systemctl enable --now elasticd")


def _render_unit(unit: str, user: str | None) -> str:
    python = re.sub(r'[\\"]', r"\\\g<0>", sys.executable).replace("%", "%%")
    unit = re.sub(r"(?m)^# `elasticd install-service`.*\n", "", unit)
    unit = unit.replace("/usr/bin/env elasticd", f'"{python}" -m elasticd')
    return unit.replace("User=elasticd", f"User={user or 'elasticd'}")


def _render_tmpfiles_conf(user: str | None) -> str:
    """Returns the tmpfiles.d lines that open the configs and the secret to the service alone.

    systemd applies them at each boot too, so they also hold for an image made with --root.
    """
    config_owner = f"{user} root" if user else "root elasticd"  # a user's group may be shared
    return (
        f"z /etc/elasticd/*.toml 0640 {config_owner} -\n"
        f"z /etc/elasticd/{secret_file.SERVICE_SECRET_NAME} 0600 {user or 'elasticd'} root -\n"
    )


def _write_file(path: Path, text: str, mode: int) -> None:
    with _reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.read_text(errors="replace") != text:
            print(f"kept the old one as {path.replace(f'{path}.old')}")
        path.write_text(text)
        path.chmod(mode)
    print(f"wrote {path}")


@contextlib.contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        mend = ": run it with sudo" if isinstance(error, PermissionError) else ""
        raise UsageError(f"cannot write {path} ({error.strerror}){mend}") from None


def _run_program(*argv: str) -> None:
    try:
        subprocess.run(argv, check=True, timeout=_COMMAND_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError) as error:
        raise UsageError(f"{argv[0]} failed ({error}): mend that, and install again") from None


def _user_exists(user: str) -> bool:
    try:
        return bool(pwd.getpwnam(user))
    except KeyError:
        return False


def _warn_if_inaccessible(user: str) -> None:
    uid = pwd.getpwnam(user).pw_uid
    python = Path(sys.executable)
    for folder in (*python.parents, *python.resolve().parents, *_SYSTEMD_FILES_DIR.parents):
        if not (folder.stat().st_mode & 0o001 or folder.stat().st_uid == uid or uid == 0):
            print(f"warning: {user} may not enter {folder}: install elsewhere, or use --user")
            return
