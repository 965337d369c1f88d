"""Runs the real commands as processes, and waits for conditions."""

import contextlib
import functools
import itertools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from elasticd.ctl import client
from elasticd.state import journal
from elasticd.state.directory import StateDir

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "e2e" / "jobs"
SAMPLE = ROOT / "trainer" / "dpo" / "sample"
PATIENCE_S = 300
_LOG_SUFFIXES = (".err", ".out", ".log", ".json", ".jsonl")
_MAX_LOG_BYTES = 4 << 20

PRELUDE = """\
import json, os, pathlib, signal, subprocess, sys, time
RANK, ATTEMPT = (int(os.environ.get(name, 0)) for name in ("RANK", "TORCHELASTIC_RESTART_COUNT"))
def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"rank": RANK, "attempt": ATTEMPT, **facts}) + "\\n")
def until_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def wait_until(condition, what="the condition"):
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < PATIENCE_S, f"gave up waiting for {what}"
        time.sleep(min(0.01 + waited_s / 50, 0.06))  # polling takes CPU time from the job
    return result


def need(available, reason):
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {reason}")


def need_program(name):
    need(shutil.which(name), f"the program {name}")
    return shutil.which(name)


@functools.cache
def _own_ports():
    """Returns ports that no other pytest worker uses.

    A port is free while its node is down, so another worker could otherwise take it. All are below
    torchrun's default ports and the kernel's ephemeral ports.
    """
    share = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + share, 29_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


def try_to_listen(port):
    with contextlib.suppress(OSError):
        return socket.create_server(("127.0.0.1", port))


def free_port():
    while not (server := try_to_listen(port := next(_own_ports()))):
        pass
    server.close()
    return port


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_files(pid):
    """Returns what a process has open, by link in /proc, or nothing if the process has exited.

    The process keeps running, so a descriptor may close between the listing and its reading.
    """
    targets = {}
    with contextlib.suppress(OSError):  # only root may list a process that is exiting
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets[link] = os.readlink(link)
    return targets


def read_lines(path):
    """Returns the complete lines of a JSON Lines file that another process may be writing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def copy_logs(source, target):
    for path in source.rglob("*"):
        # The test's processes are still running, and may remove a file.
        with contextlib.suppress(OSError):
            is_log = path.suffix in _LOG_SUFFIXES and path.is_file()
            if is_log and path.stat().st_size <= _MAX_LOG_BYTES:
                copy = target / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


def replace_text(path, value):
    """Replaces the file atomically."""
    path.with_name("new").write_text(f"{value}\n")
    path.with_name("new").rename(path)


def order_fault(folder, kind, rank, attempt):
    """Tells jobs/faulty.py which fault to produce."""
    replace_text(folder / "fault", f"{kind} {rank} {attempt}")


def set_pace(folder, **pace):
    """Sets the step times of jobs/paced.py."""
    replace_text(folder / "pace", json.dumps(pace))


@contextlib.contextmanager
def busy_host():
    argv = [sys.executable, "-c", "while True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen(argv)).kill)
        yield


def run(*argv, cwd=None, env=None):
    return subprocess.run(
        list(map(str, argv)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


def ctl(*args):
    return run(BIN / "elasticctl", *args)


class Agent:
    def __init__(self, argv, folder, name, state_dir, env, **popen):
        self.name = None  # of its node, where there are several
        self.home = StateDir(state_dir)
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(
                list(map(str, argv)), cwd=folder, env={**os.environ, **env}, **streams | popen
            )

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    def wait(self, status=0):
        assert self.process.wait(PATIENCE_S) == status, self.stderr
        return self

    def until(self, condition, what="the condition"):
        def check():
            exited = self.process.poll() is not None
            result = condition()
            assert result or not exited, f"the agent exited before {what}:\n{self.stderr}"
            return result

        return wait_until(check, what)

    def status(self, condition=lambda status: True):
        def check():
            with contextlib.suppress(client.DaemonNotRunning):
                status = client.status(self.home)
                return condition(status) and status

        return self.until(check, "the status")

    def running(self, generation=1):
        """Returns the workers' process ids."""
        status = self.status(
            lambda s: s["job"]["state"] == "running" and s["job"]["generation"] >= generation
        )
        return [worker["pid"] for worker in self.node(status)["workers"]]

    def node(self, status):
        return next(node for node in status["nodes"] if self.name in (None, node["name"]))

    def warm(self):
        return self.node(self.status(lambda s: self.node(s)["restart"]["warm"]))["restart"]

    def events(self, kind):
        return [entry for entry in journal.read(self.home.journal) if entry["type"] == kind]

    def nth(self, kind, number):
        """Waits for that event, counting from 1."""
        self.until(lambda: len(self.events(kind)) >= number, f"{kind} {number}")
        return self.events(kind)[number - 1]

    def ctl(self, *args):
        done = ctl("--state-dir", self.home.path, *args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]


class Launcher(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.folder = folder
        self.agents = []

    def script(self, body, name="job.py", prelude=PRELUDE):
        (self.folder / name).write_text(prelude + textwrap.dedent(body))
        return name

    def start(self, *args, workers=1, env=None, state_dir=None, wrapper=(), **popen):
        name = f"agent{len(self.agents)}"
        state_dir = state_dir or self.folder / f"{name}.state"
        own = ["--state-dir", state_dir, "--metrics-addr", "off", "--nproc-per-node", workers]
        argv = [*wrapper, BIN / "elasticd", "run", *own, *args]
        self.agents.append(Agent(argv, self.folder, name, state_dir, env or {}, **popen))
        return self.agents[-1]

    def notes(self, count=0, **matching):
        """Returns the script's notes that match, after waiting until there are `count` of them."""

        def found():
            notes = read_lines(self.folder / "notes.jsonl")
            return [note for note in notes if matching.items() <= note.items()]

        if count:
            self.agents[-1].until(lambda: len(found()) >= count, f"{count} notes")
        return sorted(found(), key=lambda note: (note["attempt"], note["rank"]))

    def touch(self, name):
        (self.folder / name).touch()

    def __exit__(self, *_):
        for agent in self.agents:
            agent.process.kill()
            agent.process.wait()


@contextlib.contextmanager
def small_disk(path, size):
    """A real file system that can fill up."""
    path.mkdir()
    mounted = run(need_program("mount"), "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)
    need(mounted.returncode == 0, "the privilege to mount a tmpfs")
    try:
        yield path
    finally:
        run("umount", "--lazy", path)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
