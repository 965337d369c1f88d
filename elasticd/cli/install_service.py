"""`elasticd install-service`: installs the systemd units, a user, a secret and a sample config."""

import argparse
import contextlib
import os
import pwd
import re
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from elasticd.agent import files
from elasticd.config import secret_file
from elasticd.errors import UsageError

_SYSTEMD_FILES_DIR = Path(__file__).parents[1] / "systemd"
_COMMAND_TIMEOUT_S = 120


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="elasticd install-service",
        description="Install the systemd units for this copy of elasticd, and a secret and a "
        "sample config unless they exist. Do not start the service.",
    )
    parser.add_argument(
        "--user",
        help="The account to run as. Default: that of the installed unit, or a new one, elasticd.",
    )
    parser.add_argument(
        "--root", type=Path, metavar="DIR", help="Write the files below DIR, and run no command."
    )
    args = parser.parse_args(argv)
    etc = (args.root or Path("/")) / "etc"
    user = args.user or _installed_user(etc)
    if user and not (re.fullmatch(r"\w[\w.-]*", user) and (args.root or _user_exists(user))):
        raise UsageError(f"there is no user {user}: create it, or name another with --user")
    config = etc / "elasticd" / "elasticd.toml"
    secret = config.with_name(secret_file.SERVICE_SECRET_NAME)
    _write_systemd_files(etc, user)
    if not os.path.lexists(config):
        # Other users may not read the config, because its `env` may hold tokens.
        _write_file(config, (_SYSTEMD_FILES_DIR / config.name).read_text(), mode=0o640)
    with _reporting_write_errors(secret):
        secret_file.create(secret)
    if not args.root:
        _apply_systemd_files(user)
    print(f"for a job of several nodes, copy {secret} from one node to the others")
    print(f"next: edit {config}, then run: systemctl enable --now elasticd")


def _installed_user(etc: Path) -> str | None:
    """Returns the account that an earlier --user has named, so that an upgrade keeps it."""
    with contextlib.suppress(OSError):
        unit = (etc / "systemd/system/elasticd.service").read_text(errors="replace")
        if (found := re.search(r"(?m)^User *= *(\S+)", unit)) and found[1] != "elasticd":
            return found[1]
    return None


def _write_systemd_files(etc: Path, user: str | None) -> None:
    for unit in sorted(_SYSTEMD_FILES_DIR.glob("*.service")):
        _write_file(etc / "systemd/system" / unit.name, _render_unit(unit.read_text(), user))
    if not user:
        sysusers = (_SYSTEMD_FILES_DIR / "elasticd.sysusers").read_text()
        _write_file(etc / "sysusers.d/elasticd.conf", sysusers)
    _write_file(etc / "tmpfiles.d/elasticd.conf", _render_tmpfiles_conf(user))


def _apply_systemd_files(user: str | None) -> None:
    if not user:
        _run_program("systemd-sysusers", "elasticd.conf")
    _run_program("systemd-tmpfiles", "--create", "elasticd.conf")
    if Path("/run/systemd/system").exists():  # systemd is running
        _run_program("systemctl", "daemon-reload")
    _warn_if_inaccessible(user or "elasticd")


def _render_unit(unit: str, user: str | None) -> str:
    python = re.sub(r'[\\"]', r"\\\g<0>", sys.executable).replace("%", "%%")
    unit = re.sub(r"(?m)^# `elasticd install-service`.*\n", "", unit)
    unit = unit.replace("/usr/bin/env elasticd", f'"{python}" -m elasticd')
    return unit.replace("User=elasticd", f"User={user or 'elasticd'}")


def _render_tmpfiles_conf(user: str | None) -> str:
    """Returns the tmpfiles.d lines that let only the service read the configs and the secret.

    systemd applies them at each boot too, so they also hold for an image made with --root.
    """
    config_owner = f"{user} root" if user else "root elasticd"  # a user's group may be shared
    return (
        f"z /etc/elasticd/*.toml 0640 {config_owner} -\n"
        f"z /etc/elasticd/{secret_file.SERVICE_SECRET_NAME} 0600 {user or 'elasticd'} root -\n"
    )


def _write_file(path: Path, text: str, mode: int = 0o644) -> None:
    with _reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_replace(path) as temporary:
            temporary.write_text(text)
            temporary.chmod(mode)
            if path.exists() and path.read_text(errors="replace") != text:
                backup = path.replace(f"{path}.old")
                print(f"kept the previous file as {backup}")
    print(f"wrote {path}")


@contextlib.contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = ": run it with sudo" if isinstance(error, PermissionError) else ""
        raise UsageError(f"cannot write {path} ({error.strerror}){fix}") from None


def _run_program(*argv: str) -> None:
    try:
        subprocess.run(argv, check=True, timeout=_COMMAND_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError) as error:
        raise UsageError(f"{argv[0]} failed ({error}): fix the cause, and install again") from None


def _user_exists(user: str) -> bool:
    try:
        return bool(pwd.getpwnam(user))
    except KeyError:
        return False


def _warn_if_inaccessible(user: str) -> None:
    """Warns if the service's user could not reach the interpreter or this package."""
    uid = pwd.getpwnam(user).pw_uid
    python = Path(sys.executable)
    for directory in (*python.parents, *python.resolve().parents, *_SYSTEMD_FILES_DIR.parents):
        status = directory.stat()
        if not (status.st_mode & stat.S_IXOTH or uid in (0, status.st_uid)):
            print(f"warning: {user} may not enter {directory}: install elsewhere, or use --user")
            return
