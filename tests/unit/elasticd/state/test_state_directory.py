"""The journal, the job file, and the registry of state directories."""

import errno
import fcntl
import os
import socket
from pathlib import Path

import pytest

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import Peer, PersistentState, create_run
from elasticd.agent.core.model.job import Job, JobResult, JobState
from elasticd.agent.core.model.restart_budget import RestartBudget
from elasticd.agent.core.model.settings import JobSettings
from elasticd.errors import UsageError
from elasticd.state import job_file, journal, registry
from elasticd.state.directory import StateDir
from tests.harness import need


def entry(number):
    return {"time": number, "type": "checkpoint", "generation": 1}


def test_an_incomplete_line_does_not_affect_other_entries(tmp_path):
    path = tmp_path / "journal.jsonl"
    journal.append(path, entry(1))
    with path.open("ab") as file:
        file.write(b'{"time": 2, "ty\xff')
    journal.append(path, entry(3))
    assert journal.read(path) == [entry(1), entry(3)]


def test_unknown_event_types_and_keys_are_read_unchanged(tmp_path):
    entries = [entry(1) | {"bytes": 7}, entry(2) | {"type": "rolled_back"}]
    for written in entries:
        journal.append(tmp_path / "journal.jsonl", written)
    assert journal.read(tmp_path / "journal.jsonl") == entries


def test_the_journal_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_FILE_BYTES", 500)
    for number in range(100):
        journal.append(tmp_path / "journal.jsonl", entry(number))
    times = [found["time"] for found in journal.read(tmp_path / "journal.jsonl")]
    assert times == list(range(100 - len(times), 100))
    assert 500 <= sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1000


def test_the_job_file_round_trips_and_a_corrupt_one_is_explained(tmp_path):
    state_dir = StateDir(tmp_path)
    cluster = create_run(Peer("a", "a:1", "i"), JobSettings(), after=None)
    result = JobResult(JobState.STOPPED, 75, "\udcff")
    cluster = replace(
        cluster, job=Job("run", 4, budget=RestartBudget(2, 10, True, 1, (5.0,)), result=result)
    )
    job = job_file.JobFile(
        "c10d", 1234, PersistentState(cluster, committed=True, current_term=7, last_logged_event=3)
    )
    job_file.save_job(state_dir, job)
    assert job_file.load_job(state_dir) == job
    state_dir.job.write_text("{")
    with pytest.raises(UsageError, match="delete it"):
        job_file.load_job(state_dir)


def test_the_same_command_twice_at_once_gets_two_directories():
    first, second = (registry.acquire_state_dir(None, "../my job", "same") for _ in range(2))
    assert first.path.parent == second.path.parent
    assert second.path.name == f"{first.path.name}-1"


def test_only_the_oldest_default_directories_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "MAX_STATE_DIRS", 2)
    chosen = registry.acquire_state_dir(tmp_path / "chosen", "job", "")
    busy = registry.acquire_state_dir(None, "busy", "")
    old, new = (StateDir(busy.path.with_name(f"{name}-00000000")) for name in ("old", "new"))
    for age, state_dir in enumerate([chosen, busy, old, new], 1):
        state_dir.path.mkdir(exist_ok=True)
        state_dir.journal.touch()
        os.utime(state_dir.journal, (age, age))
    starting = registry.acquire_state_dir(tmp_path / "starting", "job", "")  # no journal yet
    registry.prune_state_dirs(keep=starting)
    assert registry.list_state_dirs() == [new, busy]
    starting.journal.touch()
    assert registry.list_state_dirs()[0] == starting
    assert chosen.journal.exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=["lustre", "nfs"])
def test_a_home_without_locks_is_passed_over(tmp_path, monkeypatch, number):
    flock, home = fcntl.flock, os.environ["XDG_STATE_HOME"]

    def flock_outside_home(fd, operation):
        if os.readlink(f"/proc/self/fd/{fd}").startswith(home):
            raise OSError(number, os.strerror(number))
        flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", flock_outside_home)
    monkeypatch.setattr(registry, "_LOCAL_DIRS", [tmp_path])
    monkeypatch.delenv("TMPDIR")
    state_dir = registry.acquire_state_dir(None, "job", "")
    state_dir.journal.touch()
    assert (state_dir.path.parents[1], registry.list_state_dirs()) == (tmp_path, [state_dir])
    with pytest.raises(UsageError, match=r"has no file locks.*local disk with --state-dir"):
        registry.acquire_state_dir(Path(home, "chosen"), "job", "")
    monkeypatch.setattr(registry, "_LOCAL_DIRS", [])
    with pytest.raises(UsageError, match=rf"{home}.*has no file locks.*--state-dir"):
        registry.acquire_state_dir(None, "job", "")


def test_the_trial_of_a_socket_does_not_look_like_a_daemon(tmp_path, monkeypatch):
    listen, is_live = socket.socket.listen, []

    def listen_and_look(listener):
        listen(listener)
        is_live.append(StateDir(tmp_path).is_live())

    monkeypatch.setattr(socket.socket, "listen", listen_and_look)
    registry.acquire_state_dir(tmp_path, "job", "")
    assert (is_live, os.listdir(tmp_path)) == ([False], ["lock"])


def test_a_fallback_that_is_also_tmpdir_keeps_as_many_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(registry, "_LOCAL_DIRS", [tmp_path])
    monkeypatch.setattr(registry, "MAX_STATE_DIRS", 2)
    earlier = registry.default_state_dir("job", "earlier")
    earlier.mkdir()
    registry.prune_state_dirs(registry.acquire_state_dir(None, "job", "later"))
    assert earlier.exists()


def test_a_fallback_that_another_user_has_prepared_is_passed_over(tmp_path, monkeypatch):
    need(os.geteuid() == 0, "root, to create another user's link")
    parents = [tmp_path / "tmp", tmp_path / "var-tmp"]
    for parent in parents:
        parent.mkdir()
    (link := parents[0] / "elasticd-0").symlink_to(tmp_path)
    os.lchown(link, 54321, 54321)
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    monkeypatch.delenv("TMPDIR")
    monkeypatch.setattr(registry, "_LOCAL_DIRS", parents)
    root = registry.acquire_state_dir(None, "job", "").path.parent
    assert (root.parent, root.stat().st_mode & 0o777) == (parents[1], 0o700)
