"""A real systemd, as a user manager with its own /run and cgroup, that sees only our units."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from elasticd.state.directory import StateDir
from tests.harness import BIN, Agent, need, need_program, run, wait_until

_MANAGER = """
    mount -t tmpfs tmpfs /run && mkdir -p /run/systemd/system /run/xdg &&
    mount -t cgroup2 cgroup2 /sys/fs/cgroup &&
    exec /lib/systemd/systemd --user --unit=basic.target --log-target=console
"""


def write_config(path, **tables):
    def show(value):
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key} = {show(one)}" for key, one in value.items()) + " }"
        return json.dumps(value, default=str)

    lines = []
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {show(value)}" for key, value in table.items())]
    path.write_text("\n".join(lines) + "\n")
    return path


class Systemd(contextlib.AbstractContextManager):
    def __init__(self, directory):
        self.directory, self.units = directory, directory / "root/etc/systemd/system"
        need_program("systemctl")
        mounts = run("findmnt", "-nt", "cgroup2", "-o", "TARGET").stdout.split()
        need(mounts and os.geteuid() == 0, "root and a cgroup2 mount")
        own = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
        self._cgroup = Path(f"{mounts[0]}{own}") / f"elasticd-test-{os.getpid()}"
        with contextlib.suppress(OSError):
            self._cgroup.mkdir()
        need(self._cgroup.exists(), "the privilege to make a cgroup")
        assert (
            run(BIN / "elasticd", "install-service", "--root", directory / "root").returncode == 0
        )
        (self.units / "basic.target").write_text("[Unit]\nDefaultDependencies=no\n")
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "XDG_RUNTIME_DIR": "/run/xdg",
            "SYSTEMD_UNIT_PATH": str(self.units),
            "SYSTEMD_GENERATOR_PATH": "/run/none",
            "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": "/run/none",
        }
        enter = 'echo $$ > "$0/cgroup.procs" && exec unshare --cgroup --mount sh -c "$1"'
        with (directory / "systemd.log").open("w") as log:
            argv = ["sh", "-c", enter, self._cgroup, _MANAGER]
            self.process = subprocess.Popen(argv, env=env, stdout=log, stderr=log)
        socket = Path(f"/proc/{self.process.pid}/root/run/xdg/systemd/private")
        wait_until(lambda: socket.exists() or self.process.poll() is not None, "systemd")
        assert self.process.poll() is None, (directory / "systemd.log").read_text()

    def service(self, name, settings=""):
        """Returns an instance of elasticd@.service.

        The service runs as the manager's own user, since no other may write to the manager's
        socket. It logs to a file, since the manager has no journal.
        """
        log = self.directory / f"{name}.log"
        drop_in = self.units / f"elasticd@{name}.service.d" / "test.conf"
        drop_in.parent.mkdir()
        drop_in.write_text(
            f"[Service]\nUser=\nStandardOutput=append:{log}\nStandardError=inherit\n{settings}\n"
        )
        unit = self.units / "elasticd@.service"
        unit.write_text(
            unit.read_text().replace(" /etc/elasticd/", f" {self.directory}/root/etc/elasticd/")
        )
        return Service(self, name, log)

    def ctl(self, *args):
        enter = ["nsenter", "--mount", "--target", self.process.pid]
        return run(*enter, "systemctl", "--user", *args, env={"XDG_RUNTIME_DIR": "/run/xdg"})

    def processes(self, unit="*"):
        files = self._cgroup.rglob("cgroup.procs")
        files = (file for file in files if file.parent.match(unit))
        return [int(pid) for file in files for pid in file.read_text().split()]

    def __exit__(self, *_):
        def is_gone():
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                for directory, _, _ in os.walk(self._cgroup, topdown=False):
                    os.rmdir(directory)
            return not self._cgroup.exists()

        self.process.kill()
        self.process.wait()
        wait_until(is_gone, "an empty cgroup")


class Service(Agent):
    def __init__(self, systemd, name, log):
        self._systemd, self.unit = systemd, f"elasticd@{name}.service"
        self.process, self.name, self._err = systemd.process, None, log
        self.config = systemd.directory / "root/etc/elasticd" / f"{name}.toml"
        # A user manager's StateDirectory moved from .config to .local/state in systemd 254.
        self._homes = [
            StateDir(systemd.directory / base / "elasticd" / name)
            for base in (".local/state", ".config")
        ]

    @property
    def home(self):
        return next((home for home in self._homes if home.path.exists()), self._homes[0])

    def do(self, command, succeeds=True):
        done = self._systemd.ctl(command, self.unit)
        assert (done.returncode == 0) == succeeds, done.stderr + self.stderr

    def show(self, name):
        return self._systemd.ctl("show", "--value", "-p", name, self.unit).stdout.strip()
