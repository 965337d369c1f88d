"""Which of a job's processes py-spy may read, and what is reported about the others."""

import json
import os
import signal
import sys

import pytest

from tests.harness import ROOT, need_program, run

STARTS_CHILDREN = """
    if (fork := os.fork()) == 0:
        note(fork=os.getpid())
        until_file("finish")
        os._exit(0)
    note(worker=os.getpid(), program=subprocess.Popen(["sleep", "600"]).pid)
    until_file("finish")
"""


@pytest.fixture
def start(launcher, tmp_path):
    """Starts an agent whose processes record whom they allow to trace them."""
    library, source = tmp_path / "yama.so", ROOT / "tests/stand_in/yama.c"
    built = run(need_program("gcc"), "-shared", "-fPIC", "-Werror", "-o", library, source)
    assert built.returncode == 0, built.stderr
    env = {"LD_PRELOAD": str(library), "STAND_IN_YAMA": str(tmp_path / "tracers")}
    return lambda *args: launcher.start(*args, env=env)


def tracers(launcher):
    lines = (launcher.folder / "tracers").read_text().splitlines()
    return {int(tracee): int(tracer) for tracee, tracer in map(str.split, lines)}


def read_threads(agent, is_complete):
    """Tries again, because py-spy can miss its deadline on a busy host."""

    def read():
        (group,) = json.loads(agent.ctl("stacks", "--json"))["groups"]
        threads = {thread["name"]: thread for thread in group["threads"]}
        return is_complete(threads) and threads

    return agent.until(read)


def test_a_fork_is_read_and_an_unreadable_child_is_reported(launcher, start):
    agent = start("--max-restarts", 1, launcher.script(STARTS_CHILDREN))
    launcher.notes(2)
    agent.warm()
    os.kill(agent.running()[0], signal.SIGKILL)
    for attempt in (0, 1):  # cold, and then warm
        first, second = launcher.notes(2, attempt=attempt)
        pids = first | second
        for name in ("worker", "fork"):
            assert tracers(launcher).get(pids[name]) == agent.process.pid
    fork, program = f"process {pids['fork']}", f"process {pids['program']}"
    threads = read_threads(agent, lambda threads: threads.get(fork, {}).get("frames"))
    assert threads[program]["problem"].startswith("py-spy cannot read it (")


def test_a_program_that_is_not_started_through_python_is_read(launcher, start):
    script = launcher.script("note(pid=os.getpid()); until_file('finish')")
    agent = start("--no-python", sys.executable, script)
    (note,) = launcher.notes(1)
    assert tracers(launcher).get(note["pid"]) == agent.process.pid
    read_threads(agent, lambda threads: "until_file" in str(threads))
