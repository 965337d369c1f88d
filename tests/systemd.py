"""A real systemd as PID 1 of its own namespaces, with journald and the installed units.

Its root is a temporary directory. Of this machine it sees /usr, the source and the interpreter,
all read-only. It loads none of the machine's units, its /proc/sys and /sys are read-only, and it
lacks the capabilities that act on the whole machine.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from elasticd.state.directory import StateDir
from tests.harness import BIN, ROOT, Agent, Launcher, need, need_program, run, wait_until

_NAMESPACES = ("--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup")
_PATH = "/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
# Runs in the new root directory. The arguments are the paths to share.
_BOOT = """
    umask 022
    mount --bind . .
    cd "$PWD"
    mkdir -p dev proc run sys var
    mkdir -m 1777 tmp var/tmp
    for path; do
        mkdir -p "./$path"
        mount -o bind,ro "$path" "./$path"
    done
    mount -t tmpfs -o mode=755 tmpfs dev
    mount -t tmpfs -o mode=755 tmpfs run
    mount -t tmpfs -o mode=755 tmpfs usr/local/sbin
    mknod -m 666 dev/null c 1 3
    mknod -m 666 dev/zero c 1 5
    mknod -m 666 dev/random c 1 8
    mknod -m 666 dev/urandom c 1 9
    mount -t proc proc proc
    mount -o bind,ro proc/sys proc/sys
    mount -t tmpfs -o mode=755 tmpfs proc/driver
    mount -t sysfs -o ro sysfs sys
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    pivot_root . .
    umount --lazy .
    cd /
    mount --make-rshared /
    exec setpriv --bounding-set "$DROPPED" /lib/systemd/systemd --unit=multi-user.target
"""
_ENV = {
    "PATH": _PATH,
    "DROPPED": "-sys_time,-sys_module,-sys_boot,-sys_rawio,-sys_tty_config,-audit_control,"
    "-audit_write,-audit_read,-mac_admin,-bpf",
    "container": "test",
    "SYSTEMD_UNIT_PATH": "/etc/systemd/system",
    "SYSTEMD_GENERATOR_PATH": "/none",
    "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": "/none",
}
_NO_DEPENDENCIES = "[Unit]\nDefaultDependencies=no\n"
_ETC_FILES = {
    "passwd": "root:x:0:0::/root:/bin/sh\n",
    "group": "root:x:0:\n",
    "hostname": "localhost\n",
    "hosts": "127.0.0.1 localhost\n",
    "machine-id": "e1a57cd0e1a57cd0e1a57cd0e1a57cd0\n",
    "systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n",
    "systemd/system/sysinit.target": _NO_DEPENDENCIES,
    "systemd/system/basic.target": _NO_DEPENDENCIES,
    "systemd/system/multi-user.target": f"{_NO_DEPENDENCIES}Wants=systemd-journald.service\n"
    "After=systemd-journald.service\n",
    "systemd/system/systemd-journald.socket": f"{_NO_DEPENDENCIES}[Socket]\nPassCredentials=yes\n"
    "ListenDatagram=/run/systemd/journal/socket\nListenStream=/run/systemd/journal/stdout\n",
    "systemd/system/systemd-journald.service": f"{_NO_DEPENDENCIES}"
    "Requires=systemd-journald.socket\n"
    "[Service]\nType=notify\nStandardOutput=null\nExecStart=/lib/systemd/systemd-journald\n",
}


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


class Systemd:
    """`root` is its root directory, as this process sees it."""

    def __init__(self, root, process):
        self.root, self.process = root, process
        (self.pid,) = [child.pid for child in psutil.Process(process.pid).children()]

    def run(self, *argv):
        enter = ["nsenter", *_NAMESPACES, "--target", self.pid]
        return run(*enter, "env", "-i", f"PATH={_PATH}", *argv)

    def check(self, *argv):
        done = self.run(*argv)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def path(self, inner):
        """Returns a path to one of its files, even if that is on one of its own mounts."""
        return Path(f"/proc/{self.pid}/root{inner}")

    @contextlib.contextmanager
    def service(self, instance=None, settings=""):
        """Yields elasticd.service or an instance of the template, and then kills and resets it."""
        service = Service(self, instance)
        drop_in = self.root / f"etc/systemd/system/{service.unit}.d/test.conf"
        drop_in.parent.mkdir(exist_ok=True)
        drop_in.write_text(f"[Service]\n{settings}\n")
        self.check("systemctl", "daemon-reload")
        try:
            yield service
        finally:
            print(service.stderr)  # pytest shows this if the test has failed
            self.run("systemctl", "stop", "--no-block", service.unit)
            self.run("systemctl", "kill", "--signal", "KILL", service.unit)
            service.do("stop")
            for directory in (service.home.path, service.launcher.folder):
                shutil.rmtree(directory, ignore_errors=True)


class Service(Agent):
    """`directory` is the job's directory inside, and `launcher.folder` is the same one outside."""

    def __init__(self, systemd, instance):
        name = instance or "elasticd"
        self._systemd, self.process, self.name = systemd, systemd.process, None
        self.unit = f"elasticd@{instance}.service" if instance else "elasticd.service"
        self.home = StateDir(systemd.root / "var/lib/elasticd" / name)
        self.config = f"/etc/elasticd/{name}.toml"
        self.directory = f"/srv/{name}"
        systemd.check("install", "--directory", "--owner", "elasticd", self.directory)
        self.launcher = Launcher(systemd.root / "srv" / name)
        self.launcher.agents.append(self)

    @property
    def stderr(self):
        return self._systemd.check("journalctl", "--output", "short", "--unit", self.unit)

    def configure(self, **tables):
        write_config(self._systemd.path(self.config), **tables)

    def do(self, command, succeeds=True):
        done = self._systemd.run("systemctl", command, self.unit)
        assert (done.returncode == 0) == succeeds, done.stderr + self.stderr

    def show(self, name):
        return self._systemd.check("systemctl", "show", "--value", "-p", name, self.unit).strip()

    def processes(self):
        """Returns the ids, as this process sees them, of the unit's processes."""
        cgroups = self._systemd.path("/sys/fs/cgroup").rglob(f"{self.unit}/cgroup.procs")
        return [int(pid) for cgroup in cgroups for pid in cgroup.read_text().split()]


@contextlib.contextmanager
def boot(root):
    """Starts systemd, runs `elasticd install-service` under it, and yields a `Systemd`."""
    for program in ("systemctl", "unshare", "setpriv", "pivot_root"):
        need_program(program)
    _fill_root(root)
    with _own_cgroup() as cgroup:
        join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup]
        unshare = ["setpriv", "--pdeathsig", "KILL", "unshare", *_NAMESPACES, "--kill-child"]
        argv = [*join, *unshare, "sh", "-ec", _BOOT, "sh", *_shared_paths()]
        with subprocess.Popen(argv, cwd=root, env=_ENV, stdin=subprocess.DEVNULL) as process:
            try:
                yield _install(root, process)
            finally:
                process.kill()


def _install(root, process):
    def has_started():
        assert process.poll() is None, "systemd has exited"
        children = psutil.Process(process.pid).children()
        return any(
            Path(f"/proc/{c.pid}/root/run/systemd/journal/stdout").exists()
            for c in children
            if c.name() == "systemd"
        )

    wait_until(has_started, "systemd")
    systemd = Systemd(root, process)
    systemd.check("systemctl", "start", "multi-user.target")
    assert "warning" not in systemd.check(BIN / "elasticd", "install-service")
    return systemd


def _fill_root(root):
    root.chmod(0o755)
    for name, text in _ETC_FILES.items():
        (root / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "etc" / name).write_text(text)
    for name in ("os-release", "ld.so.cache"):
        shutil.copy(f"/etc/{name}", root / "etc")
    for link in filter(Path.is_symlink, _system_directories()):
        (root / link.name).symlink_to(link.readlink())


def _system_directories():
    return [Path("/usr"), Path("/bin"), Path("/sbin"), *Path("/").glob("lib*")]


def _shared_paths():
    """Returns what to mount. The parents are made anew, so any user may enter them."""
    system = [path for path in _system_directories() if not path.is_symlink()]
    source = [ROOT / name for name in ("elasticd", "agent", "trainer", "systemd", "tests")]
    python = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve().parents[1]}
    return [*system, "/etc/alternatives", *sorted({*source, *python} - {*system})]


@contextlib.contextmanager
def _own_cgroup():
    mounts = run("findmnt", "-nt", "cgroup2", "-o", "TARGET").stdout.split()
    need(mounts and os.geteuid() == 0, "root and a cgroup2 mount")
    need(run("unshare", *_NAMESPACES, "true").returncode == 0, "the privilege to make namespaces")
    own = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    cgroup = Path(f"{mounts[0]}{own}") / f"elasticd-test-{os.getpid()}"
    with contextlib.suppress(OSError):
        cgroup.mkdir()
    need(cgroup.exists(), "the privilege to make a cgroup")
    try:
        yield cgroup
    finally:
        remove = ["find", cgroup, "-depth", "-type", "d", "-delete"]
        wait_until(lambda: run(*remove).returncode == 0, "an empty cgroup")
