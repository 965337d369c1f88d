"""The state directory and what is stored in it."""

import os
import socket

import pytest

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, Peer, PersistentState, create_run
from elasticd.agent.core.model.faults import Quarantine
from elasticd.agent.core.model.goodput import GoodputStats, TimeBreakdown
from elasticd.agent.core.model.job import Job, JobResult, JobState
from elasticd.agent.core.model.restart_budget import RestartBudget
from elasticd.agent.core.model.settings import JobSettings
from elasticd.ctl import client, parser
from elasticd.ctl.wait import send_and_wait
from elasticd.errors import UsageError
from elasticd.state import job_file, journal, registry
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from elasticd.state.goodput_history import HistoryRecorder


def entry(number):
    return {"time": number, "type": "checkpoint", "generation": 1}


def test_a_torn_line_costs_only_itself(tmp_path):
    path = tmp_path / "journal.jsonl"
    journal.append(path, entry(1))
    with path.open("ab") as file:
        file.write(b'{"time": 2, "ty\xff')
    journal.append(path, entry(3))
    assert journal.read(path) == [entry(1), entry(3)]


def test_the_journal_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_FILE_BYTES", 500)
    for number in range(100):
        journal.append(tmp_path / "journal.jsonl", entry(number))
    times = [found["time"] for found in journal.read(tmp_path / "journal.jsonl")]
    assert times == list(range(100 - len(times), 100))
    assert 500 <= sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1000


def test_the_job_is_stored_whole_and_a_damaged_record_is_explained(tmp_path):
    home = StateDir(tmp_path)
    record = create_run(Peer("a", "a:1", "i"), JobSettings(), after=None)
    verdict = JobResult(JobState.STOPPED, 75, "\udcff")
    record = replace(
        record, job=Job("run", 4, budget=RestartBudget(2, 10, True, 1, (5.0,)), result=verdict)
    )
    job = job_file.JobFile(
        "c10d", 1234, PersistentState(record, committed=True, current_term=7, last_logged_event=3)
    )
    job_file.save_job(home, job)
    assert job_file.load_job(home) == job
    home.job.write_text("{")
    with pytest.raises(UsageError, match="delete it"):
        job_file.load_job(home)


def test_the_same_command_twice_at_once_gets_two_directories():
    first, second = (registry.acquire_state_dir(None, "../my job", "same") for _ in range(2))
    assert first.path.parent == second.path.parent
    assert second.path.name == f"{first.path.name}-1"


def test_only_the_oldest_default_directories_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "MAX_STATE_DIRS", 2)
    chosen = registry.acquire_state_dir(tmp_path / "chosen", "job", "")
    busy = registry.acquire_state_dir(None, "busy", "")
    old, new = (StateDir(busy.path.with_name(f"{name}-00000000")) for name in ("old", "new"))
    for age, home in enumerate([chosen, busy, old, new], 1):
        home.path.mkdir(exist_ok=True)
        home.journal.touch()
        os.utime(home.journal, (age, age))
    starting = registry.acquire_state_dir(tmp_path / "starting", "job", "")  # it has no journal yet
    registry.prune_state_dirs(but=starting)
    assert registry.list_state_dirs() == [new, busy]
    starting.journal.touch()
    assert registry.list_state_dirs()[0] == starting
    assert chosen.journal.exists()


def test_a_workers_text_cannot_drive_the_terminal():
    incident = {"type": "incident", "generation": 1, "action": "restart"}
    told = format_event({**incident, "evidence": "a\x1b[2J\rb\x9b\nc"})
    assert told == "generation 1: a\\x1b[2J\\rb\\x9b; restarting\n    c"


def test_a_login_node_finds_the_nodes_that_any_job_left_in_quarantine(monkeypatch, capsys):
    jobs = [{"a": True, "b": True}, {"b": False, "c": True}, {"d": False}]
    for age, nodes in enumerate(jobs, 1):
        monkeypatch.setattr(socket, "gethostname", lambda age=age: f"compute{age}")
        home = registry.acquire_state_dir(None, "job", "")
        members = tuple(
            ClusterMember(
                Peer(name, "host:1", "x"), quarantine=Quarantine("bad") if is_out else None
            )
            for name, is_out in nodes.items()
        )
        record = replace(create_run(members[0].peer, JobSettings(), None), members=members)
        job_file.save_job(home, job_file.JobFile(persistent_state=PersistentState(record)))
        home.journal.touch()
        os.utime(home.journal, (age, age))
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    assert (parser.main(["exclude"]), capsys.readouterr().out) == (0, "--exclude=a,c\n")


def test_a_killed_daemon_is_not_given_the_last_runs_verdict(tmp_path):
    home = StateDir(tmp_path)
    ended = {"type": "job_ended", "state": "succeeded", "reason": "well", "exit_status": 0}
    for entry, says_so in ((ended, True), ({"type": "agent_started"}, False)):
        journal.append(home.journal, {"time": 1.0, "generation": 1, "schema": 1, **entry})
        with pytest.raises(client.DaemonNotRunning) as error:
            client.status(home)
        assert ("succeeded" in str(error.value)) == says_so


def test_an_earlier_job_does_not_thin_out_the_step_times(tmp_path):
    chronicle = HistoryRecorder(StateDir(tmp_path))
    for began_at in (0, 1e7):
        for step in range(5):
            laps = TimeBreakdown("training", step=step, step_s=1.0)
            chronicle.add_sample(GoodputStats(began_at, began_at + step, 0, laps))
    assert [at - 1e7 for at, _, _ in chronicle.points] == [0, 1, 2, 3, 4]


def test_a_restart_does_not_wait_for_a_job_that_has_failed_again(monkeypatch):
    jobs = [{"generation": n, "state": "failed", "reason": f"try {n}"} for n in (1, 1, 4)]
    monkeypatch.setattr(client, "status", lambda home: {"job": jobs.pop(0), "checkpoint": {}})
    monkeypatch.setattr(client, "send_command", lambda *_: {"order": "restart"})
    with pytest.raises(client.ClientError, match="has failed: try 4"):
        send_and_wait(None, "restart", {}, 900)
