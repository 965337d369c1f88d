"""Other users of the host can read none of a job's state and logs."""

import os
import stat

import pytest

from elasticd.errors import UsageError
from elasticd.state import registry


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_an_existing_state_directory_becomes_private_with_its_old_files(tmp_path):
    state = tmp_path / "state"
    (state / "logs").mkdir(parents=True)
    (state / "journal.jsonl").touch()
    registry.acquire_state_dir(state, "job", "")
    assert [mode(state / name) for name in (".", "logs", "journal.jsonl")] == [0o700, 0o700, 0o600]


def test_a_shared_directory_keeps_its_mode_and_elasticds_files_are_private(launcher, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "notes.txt").touch()
    flags = ["--log-dir", tmp_path / "out", "--tee", 3]
    launcher.start(*flags, launcher.script("print('hello')"), state_dir=project).wait()
    assert (mode(project), mode(project / "notes.txt")) == (0o755, 0o644)
    ours = [project / name for name in ("job.json", "journal.jsonl", "logs")]
    ours += [*project.glob("logs/**/*"), *tmp_path.glob("out/**/*")]
    assert sum(path.name == "stdout.log" for path in ours) == 2
    assert [path for path in ours if mode(path) & 0o077] == []


def test_a_state_directory_that_others_control_is_refused(tmp_path, monkeypatch):
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o1777)
    with pytest.raises(UsageError, match=r"every user can write in it.*--state-dir"):
        registry.acquire_state_dir(shared, "job", "")
    assert mode(shared) == 0o1777
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UsageError, match=r"belongs to another user.*subdirectory.*--state-dir"):
        registry.acquire_state_dir(tmp_path, "job", "")
