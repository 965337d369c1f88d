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

from elasticd import secret_file
from elasticd.errors import UsageError

SHIPPED = Path(__file__).parent / "systemd"
_COMMAND_S = 120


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
        re.fullmatch(r"\w[\w.-]*", args.user) and (args.root or _exists(args.user))
    ):
        raise UsageError(f"there is no user {args.user}: make it, or leave --user out")
    config = root / "etc/elasticd/elasticd.toml"
    files = {
        root / "etc/systemd/system" / unit.name: _adapt(unit.read_text(), args.user)
        for unit in sorted(SHIPPED.glob("*.service"))
    }
    if not args.user:
        files[root / "etc/sysusers.d/elasticd.conf"] = (SHIPPED / "elasticd.sysusers").read_text()
    files[root / "etc/tmpfiles.d/elasticd.conf"] = _ownership(args.user)
    for path, text in files.items():
        _write(path, text, 0o644)
    if not os.path.lexists(config):
        _write(config, (SHIPPED / config.name).read_text(), 0o640)  # its `env` may hold tokens
    secret = config.with_name(secret_file.BESIDE_CONFIG)
    with _writing(secret):
        secret_file.create(secret)
    if not args.root:
        if not args.user:
            _run("systemd-sysusers", "elasticd.conf")
        _run("systemd-tmpfiles", "--create", "elasticd.conf")
        if Path("/run/systemd/system").exists():
            _run("systemctl", "daemon-reload")
        _warn_if_hidden(args.user or "elasticd")
    print(f"for a job of several nodes, copy {secret} from one node to the others")
    print(f"next: edit {config}, then run: systemctl enable --now elasticd")


def _adapt(unit: str, user: str | None) -> str:
    python = re.sub(r'[\\"]', r"\\\g<0>", sys.executable).replace("%", "%%")
    unit = re.sub(r"(?m)^# `elasticd install-service`.*\n", "", unit)
    unit = unit.replace("/usr/bin/env elasticd", f'"{python}" -m elasticd')
    return unit.replace("User=elasticd", f"User={user or 'elasticd'}")


def _ownership(user: str | None) -> str:
    """Returns the tmpfiles.d lines that open the configs and the secret to the service alone.

    systemd applies them at each boot too, so they also hold for an image made with --root.
    """
    config_owner = f"{user} root" if user else "root elasticd"  # a user's group may be shared
    return (
        f"z /etc/elasticd/*.toml 0640 {config_owner} -\n"
        f"z /etc/elasticd/{secret_file.BESIDE_CONFIG} 0600 {user or 'elasticd'} root -\n"
    )


def _write(path: Path, text: str, mode: int) -> None:
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.read_text(errors="replace") != text:
            print(f"kept the old one as {path.replace(f'{path}.old')}")
        path.write_text(text)
        path.chmod(mode)
    print(f"wrote {path}")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        mend = ": run it with sudo" if isinstance(error, PermissionError) else ""
        raise UsageError(f"cannot write {path} ({error.strerror}){mend}") from None


def _run(*argv: str) -> None:
    try:
        subprocess.run(argv, check=True, timeout=_COMMAND_S)
    except (OSError, subprocess.SubprocessError) as error:
        raise UsageError(f"{argv[0]} failed ({error}): mend that, and install again") from None


def _exists(user: str) -> bool:
    try:
        return bool(pwd.getpwnam(user))
    except KeyError:
        return False


def _warn_if_hidden(user: str) -> None:
    uid = pwd.getpwnam(user).pw_uid
    python = Path(sys.executable)
    for folder in (*python.parents, *python.resolve().parents, *SHIPPED.parents):
        if not (folder.stat().st_mode & 0o001 or folder.stat().st_uid == uid or uid == 0):
            print(f"warning: {user} may not enter {folder}: install elsewhere, or use --user")
            return
