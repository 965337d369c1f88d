"""What the fork server preloads, and when a restart is cold instead."""

import json
import os
import signal

import psutil
import pytest

from tests.harness import ctl
from tests.warm import Environment, restart

PACKAGES = {
    "plain": """
        import os
        IMPORT_PID, MODE = os.getpid(), os.getenv("MODE")
        os.environ["PLAIN"] = "set"
    """,
    "rank_reader": "import os; RANK = os.environ.get('RANK')",
    "copies_env": "import os; ALL = os.environ.copy()",
    "imports_rank_reader": "import rank_reader",
    "threaded": "from threading import *; T = Thread(target=Event().wait, daemon=True); T.start()",
    "opens_socket": "import socket; PAIR = socket.socketpair()",
    "plugin_host": "import own",
    "fails_in_fork": "import os; IMPORT_PID = os.getpid()",
}
NOTE_IMPORT_PID = "import plain; note(pid=os.getpid(), import_pid=plain.IMPORT_PID); signal.pause()"


@pytest.fixture
def env(launcher):
    """An environment in which PACKAGES are installed."""
    (launcher.folder / "own.py").write_text("import os; IMPORT_PID = os.getpid(); VALUE = 1")
    return Environment(launcher, PACKAGES)


@pytest.fixture
def start(env):
    return env.start


def test_unsafe_packages_are_left_out_and_the_rest_are_preloaded(launcher, start):
    agent = start("""
        os.environ["MODE"] = "chosen by the script"
        import plain, imports_rank_reader, rank_reader, threaded, opens_socket, plugin_host, own
        shared = [m.__name__ for m in (plain, own) if m.IMPORT_PID != os.getpid()]
        has_own_rank = int(rank_reader.RANK) == RANK
        facts = [plain.MODE, os.environ["PLAIN"], has_own_rank, threaded.T.is_alive()]
        note(pid=os.getpid(), shared=shared, facts=facts)
        signal.pause()
    """)
    launcher.notes(2)
    assert agent.warm()["left_out"] == {
        "imports_rank_reader": "reads RANK",
        "rank_reader": "reads RANK",
        "threaded": "starts a thread",
        "opens_socket": "opens a socket or a pipe",
        "plugin_host": "imports the job's own module own",
    }
    assert "rank_reader is not preloaded: it reads RANK" in ctl("status").stdout
    for note in restart(launcher):
        assert (note["shared"], note["facts"]) == (
            ["plain"],
            ["chosen by the script", "set", True, True],
        )


def test_a_rejected_import_does_not_repeat_the_slow_ones_before_it(launcher, env, tmp_path):
    slow = """
        import os, time
        if "RANK" not in list(os.environ):  # in the fork server
            print(os.getpid(), file=open("imports", "a"), flush=True)
            started_at = time.process_time()
            while time.process_time() < started_at + 0.55:
                pass
    """
    env.install("slow", slow)
    agent = env.start(f"import slow, threaded, opens_socket; {NOTE_IMPORT_PID}")
    launcher.notes(2)
    assert agent.warm()["left_out"].keys() == {"threaded", "opens_socket"}
    backup = psutil.Process(restart(launcher)[0]["import_pid"])
    assert backup.num_threads() == 1
    [first_pid] = map(int, (tmp_path / "imports").read_text().split())
    assert first_pid == backup.parent().ppid()
    os.kill(first_pid, signal.SIGKILL)  # as the agent does when it retires the fork server
    agent.until(lambda: not backup.is_running())


def test_a_package_imported_under_a_ranks_own_settings_is_not_shared(launcher, start):
    agent = start("""
        os.environ["MODE"] = f"mode {RANK}"
        import plain
        note(pid=os.getpid(), mode=plain.MODE)
        signal.pause()
    """)
    agent.status(lambda status: "plain" in agent.node(status)["restart"]["left_out"])
    assert [note["mode"] for note in restart(launcher)] == ["mode 0", "mode 1"]


def test_neither_find_spec_nor_the_agents_own_rank_leaves_a_package_out(start, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    agent = start("""
        __import__("importlib.util").util.find_spec("plain")
        os.environ["MODE"] = "later"
        import plain, copies_env
        signal.pause()
    """)
    assert agent.warm()["left_out"] == {}


def test_edited_code_is_picked_up_and_later_restarts_are_warm_again(launcher, start, tmp_path):
    agent = start("import own, plain; note(pid=os.getpid(), value=own.VALUE); signal.pause()")
    agent.warm()
    (tmp_path / "own.py").write_text("VALUE = 22")
    assert [note["value"] for note in restart(launcher)] == [22, 22]
    agent.warm()
    restart(launcher, attempt=2)
    agent.until(lambda: len(agent.events("generation")) == 3)
    _, edited, later = agent.events("generation")
    assert (edited["cold_reason"], later["start"]) == (f"{tmp_path}/own.py has changed", "warm")


def test_a_package_installed_on_pythonpath_is_a_library(launcher, env, tmp_path):
    target = tmp_path / "target"
    for directory in ("library", "library-1.0.dist-info"):
        (target / directory).mkdir(parents=True)
    (target / "library-1.0.dist-info" / "RECORD").write_text("library/__init__.py,,\n")
    for name in ("library/__init__.py", "beside.py"):
        (target / name).write_text("import os; IMPORT_PID = os.getpid()")
    env.install("extension", "import library")
    script = """
        import extension, library, beside
        note(pid=os.getpid(), shared=[m.IMPORT_PID != os.getpid() for m in (library, beside)])
        signal.pause()
    """
    agent = env.start(script, env={"PYTHONPATH": str(target)})
    launcher.notes(2)
    assert agent.warm()["left_out"] == {}
    assert restart(launcher)[0]["shared"] == [True, False]


def test_a_namespace_package_can_span_a_module_system_and_a_checkout(launcher, env, tmp_path):
    directories = {"core": tmp_path / "prefix/lib/python3/site-packages", "own": tmp_path / "git"}
    for name, directory in directories.items():
        (directory / "space").mkdir(parents=True)
        (directory / "space" / f"{name}.py").write_text("import os; IMPORT_PID = os.getpid()")
    script = """
        from space import core, own
        note(pid=os.getpid(), shared=[m.IMPORT_PID != os.getpid() for m in (core, own)])
        signal.pause()
    """
    agent = env.start(script, env={"PYTHONPATH": ":".join(map(str, directories.values()))})
    launcher.notes(2)
    assert agent.warm()["left_out"] == {}
    assert restart(launcher)[0]["shared"] == [True, False]


def test_a_restart_does_not_wait_for_a_fork_server_that_is_not_ready(launcher, env, tmp_path):
    slow = """
        import os, time
        if "TORCHELASTIC_RESTART_COUNT" not in os.environ:  # in the fork server
            open("importing", "w").close()
            time.sleep(20)
            open("imported", "w").close()
    """
    env.install("slow", slow)
    agent = env.start("import slow; note(pid=os.getpid()); signal.pause()")
    agent.until((tmp_path / "importing").exists)
    restart(launcher)
    assert not (tmp_path / "imported").exists()
    assert agent.nth("generation", 2)["cold_reason"] == "the fork server is still importing"


def test_a_failed_warm_start_is_retried_cold_outside_the_restart_budget(launcher, start):
    script = """
        import fails_in_fork
        assert fails_in_fork.IMPORT_PID == os.getpid(), "cannot work in a fork"
        note(pid=os.getpid())
        ATTEMPT or signal.pause()
    """
    agent = start(script, max_restarts=1)
    agent.warm()
    os.kill(launcher.notes(2)[0]["pid"], signal.SIGKILL)
    agent.wait()
    assert [event["start"] for event in agent.events("generation")] == ["cold", "warm", "cold"]


def test_the_cold_flag_turns_forking_off_and_status_says_so(launcher, start):
    start(NOTE_IMPORT_PID, "--cold")
    assert all(note["pid"] == note["import_pid"] for note in restart(launcher))
    assert "cold, because --cold was given" in ctl("status").stdout


def test_workers_survive_the_fork_server_and_it_is_started_again(launcher, start):
    agent = start(NOTE_IMPORT_PID)
    agent.warm()
    notes = restart(launcher)
    psutil.Process(notes[0]["import_pid"]).kill()
    agent.until(lambda: not psutil.pid_exists(notes[0]["import_pid"]))
    agent.warm()
    assert agent.running(generation=2) == [note["pid"] for note in notes]
    assert all(note["pid"] != note["import_pid"] for note in restart(launcher, attempt=2))
    assert len(agent.events("incident")) == 2


def test_stacks_omit_the_probe_and_tracebacks_omit_the_runtime(launcher, start):
    agent = start("""
        import plain
        note(pid=os.getpid())
        until_file("raise")
        raise ValueError("on purpose")
    """)
    agent.warm()
    stopped = restart(launcher)[0]["pid"]
    os.kill(stopped, signal.SIGSTOP)  # its probe cannot answer, so py-spy reads it

    def read_stacks():  # on a busy host, py-spy can miss its deadline
        groups = json.loads(agent.ctl("stacks", "--json"))["groups"]
        return all(group["threads"] for group in groups) and groups

    groups = agent.until(read_stacks)
    os.kill(stopped, signal.SIGCONT)
    assert {group["problem"] for group in groups} >= {"its probe does not answer"}
    for group in groups:
        [thread] = group["threads"]
        assert not any("/runtime/" in file for file, _, _ in thread["frames"])
    launcher.touch("raise")
    evidence = agent.nth("incident", 2)["evidence"]
    assert agent.nth("generation", 2)["start"] == "warm"
    assert "Traceback" in evidence and "on purpose" in evidence
    assert "/runtime/" not in evidence


def test_an_installed_package_makes_one_restart_cold_without_an_event(launcher, env):
    agent = env.start(NOTE_IMPORT_PID)
    agent.warm()
    env.install("unused", "")
    restart(launcher)
    assert agent.nth("generation", 2)["cold_reason"] == f"{env.site}/ has changed"
    assert agent.events("code_changed") == []


def test_forks_do_not_share_their_random_numbers(launcher):
    script = launcher.script("""
        import random, numpy.random, torch
        draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=float).item()]
        note(pid=os.getpid(), draws=draws)
        signal.pause()
    """)
    agent = launcher.start("--max-restarts", 9, script, workers=2)
    launcher.notes(2)
    assert agent.warm()["left_out"] == {}
    for attempt in (1, 2):
        restart(launcher, attempt)
    assert agent.events("generation")[1]["start"] == "warm"
    assert len({draw for note in launcher.notes() for draw in note["draws"]}) == 18


def test_garbage_is_collected_as_usual_once_the_imports_pause(launcher, start):
    agent = start("""
        import gc, plain
        if os.fork() == 0:
            import own
            note(first=gc.get_threshold()[0])
            os._exit(0)
        os.wait()
        while gc.get_threshold()[0] > 10_000:
            time.sleep(0.01)
    """)
    assert agent.wait() and all(note["first"] < 10_000 for note in launcher.notes(2))
