"""What goes into the template, and when a restart is cold instead."""

import os
import signal

import psutil
import pytest

from tests.harness import ctl
from tests.warm import Environment, restart

PACKAGES = {
    "plain": "import os; BORN = os.getpid(); MODE = os.getenv('MODE'); os.environ['PLAIN'] = 'set'",
    "ranky": "import os; RANK = os.environ.get('RANK')",
    "copier": "import os; ALL = os.environ.copy()",
    "ranky_user": "import ranky",
    "threaded": "from threading import *; T = Thread(target=Event().wait, daemon=True); T.start()",
    "dialer": "import socket; PAIR = socket.socketpair()",
    "plugin_host": "import own",
    "fork_shy": "import os; BORN = os.getpid()",
}


@pytest.fixture
def env(launcher):
    """An environment that has those packages installed."""
    (launcher.folder / "own.py").write_text("import os; BORN = os.getpid(); VALUE = 1")
    return Environment(launcher, PACKAGES)


@pytest.fixture
def start(env):
    return env.start


def test_unfit_packages_are_left_out_and_the_rest_are_shared(launcher, start):
    agent = start("""
        os.environ["MODE"] = "chosen by the script"
        import plain, ranky_user, ranky, threaded, dialer, plugin_host, own
        shared = [m.__name__ for m in (plain, own) if m.BORN != os.getpid()]
        facts = [plain.MODE, os.environ["PLAIN"], int(ranky.RANK) == RANK, threaded.T.is_alive()]
        note(pid=os.getpid(), shared=shared, facts=facts)
        signal.pause()
    """)
    launcher.notes(2)
    assert agent.warm()["left_out"] == {
        "ranky_user": "reads RANK",
        "ranky": "reads RANK",
        "threaded": "starts a thread",
        "dialer": "opens a socket or a pipe",
        "plugin_host": "imports the job's own module own",
    }
    assert "ranky is not preloaded: it reads RANK" in ctl("status").stdout
    for note in restart(launcher):
        assert (note["shared"], note["facts"]) == (
            ["plain"],
            ["chosen by the script", "set", True, True],
        )


def test_a_package_imported_under_a_ranks_own_settings_is_not_shared(launcher, start):
    agent = start("""
        os.environ["MODE"] = f"mode {RANK}"
        import plain
        note(pid=os.getpid(), mode=plain.MODE)
        signal.pause()
    """)
    agent.status(lambda status: "plain" in agent.node(status)["restart"]["left_out"])
    assert [note["mode"] for note in restart(launcher)] == ["mode 0", "mode 1"]


def test_neither_a_look_for_a_package_nor_the_agents_rank_leaves_it_out(start, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    agent = start("""
        __import__("importlib.util").util.find_spec("plain")
        os.environ["MODE"] = "later"
        import plain, copier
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
    for folder in ("library", "library-1.0.dist-info"):
        (target / folder).mkdir(parents=True)
    (target / "library-1.0.dist-info" / "RECORD").write_text("library/__init__.py,,\n")
    for name in ("library/__init__.py", "beside.py"):
        (target / name).write_text("import os; BORN = os.getpid()")
    env.install("extension", "import library")
    script = """
        import extension, library, beside
        note(pid=os.getpid(), shared=[m.BORN != os.getpid() for m in (library, beside)])
        signal.pause()
    """
    agent = env.start(script, env={"PYTHONPATH": str(target)})
    launcher.notes(2)
    assert agent.warm()["left_out"] == {}
    assert restart(launcher)[0]["shared"] == [True, False]


def test_a_restart_does_not_wait_for_a_template_that_is_not_ready(launcher, env, tmp_path):
    slow = """
        import os, time
        if "TORCHELASTIC_RESTART_COUNT" not in os.environ:  # in the template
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


def test_a_warm_start_that_fails_is_tried_cold_for_free(launcher, start):
    script = """
        import fork_shy
        assert fork_shy.BORN == os.getpid(), "cannot work in a fork"
        note(pid=os.getpid())
        ATTEMPT or signal.pause()
    """
    agent = start(script, max_restarts=1)
    agent.warm()
    os.kill(launcher.notes(2)[0]["pid"], signal.SIGKILL)
    agent.wait()
    assert [event["start"] for event in agent.events("generation")] == ["cold", "warm", "cold"]


def test_cold_means_cold_and_status_says_why(launcher, start):
    start("import plain; note(pid=os.getpid(), born=plain.BORN); signal.pause()", "--cold")
    assert all(note["pid"] == note["born"] for note in restart(launcher))
    assert "cold, because --cold was given" in ctl("status").stdout


def test_the_template_can_die_without_harm(launcher, start):
    agent = start("import plain; note(pid=os.getpid(), born=plain.BORN); signal.pause()")
    agent.warm()
    notes = restart(launcher)
    psutil.Process(notes[0]["born"]).kill()
    agent.until(lambda: not psutil.pid_exists(notes[0]["born"]))
    agent.warm()
    assert agent.running(generation=2) == [note["pid"] for note in notes]
    assert all(note["pid"] != note["born"] for note in restart(launcher, attempt=2))
    assert len(agent.events("incident")) == 2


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
