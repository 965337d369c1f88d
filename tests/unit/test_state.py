"""The state directory and what is stored in it."""

import os
from dataclasses import replace

import pytest

from elasticd import journal, state_dir, storage
from elasticd.agent.core.actions import Memory
from elasticd.agent.core.budget import Budget
from elasticd.agent.core.record import Job, JobState, Peer, Settings, Verdict, found
from elasticd.errors import UsageError
from elasticd.narrate import narrate
from elasticd.state_dir import StateDir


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
    record = found(Peer("a", "a:1", "i"), Settings(), after=None)
    verdict = Verdict(JobState.STOPPED, 75, "\udcff")
    record = replace(
        record, job=Job("run", 4, budget=Budget(2, 10, True, 1, (5.0,)), verdict=verdict)
    )
    job = storage.JobFile("c10d", 1234, Memory(record, committed=True, promised=7, noted=3))
    storage.save_job(home, job)
    assert storage.load_job(home) == job
    home.job.write_text("{")
    with pytest.raises(UsageError, match="delete it"):
        storage.load_job(home)


def test_the_same_command_twice_at_once_gets_two_directories():
    first, second = (state_dir.claim(None, "../my job", "same") for _ in range(2))
    assert first.path.parent == second.path.parent
    assert second.path.name == f"{first.path.name}-1"


def test_only_the_oldest_default_directories_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(state_dir, "KEPT_JOBS", 1)
    chosen = state_dir.claim(tmp_path / "chosen", "job", "")
    busy = state_dir.claim(None, "busy", "")
    old, new = (StateDir(busy.path.with_name(f"{name}-00000000")) for name in ("old", "new"))
    for age, home in enumerate([chosen, busy, old, new], 1):
        home.path.mkdir(exist_ok=True)
        home.journal.touch()
        os.utime(home.journal, (age, age))
    state_dir.prune()
    assert state_dir.known() == [new, busy]
    assert chosen.journal.exists()


def test_a_workers_text_cannot_drive_the_terminal():
    incident = {"type": "incident", "generation": 1, "action": "restart"}
    told = narrate({**incident, "evidence": "a\x1b[2J\rb\x9b\nc"})
    assert told == "generation 1: a\\x1b[2J\\rb\\x9b; restarting\n    c"
