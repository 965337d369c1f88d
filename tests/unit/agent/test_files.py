"""Each file that must survive a crash of the host is synced, and then its directory."""

import os

import pytest
import torch

from elasticd.agent import files
from elasticd.state import job_file, journal
from elasticd.state.directory import StateDir
from elasticd.trainer.checkpoint import tool
from elasticd.trainer.dpo import files as dpo_files
from elasticd.trainer.dpo.models import export
from tests.unit.trainer.checkpoint.helpers import Training


def write_dpo_file(path):
    with dpo_files.atomic_write(path) as file:
        file.write(b"x")


def export_dpo_weights(path):
    staging = export._StagingDirectory(path)
    (path.parent / ".staging").mkdir()
    staging.add_tensor("weight", torch.ones(1))
    staging.commit()


def export_checkpoint(path):
    Training().run(path.parent / "run", 2)
    tool.export_safetensors(path.parent / "run", [2], "model", path)


WRITERS = {
    "marker.json": lambda path: files.write_atomically(path, "x"),
    "job.json": lambda path: job_file.save_job(StateDir(path.parent), job_file.JobFile()),
    "journal.jsonl": lambda path: journal.append(path, {"type": "checkpoint"}),
    "step-00000002": lambda path: Training().run(path.parent, 2),
    "scores": write_dpo_file,
    "model.safetensors": export_dpo_weights,
    "export.safetensors": export_checkpoint,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_synced_and_then_the_directory_that_names_it(tmp_path, monkeypatch, name):
    path, synced = tmp_path / name, []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    WRITERS[name](path)
    assert synced[-1] == (tmp_path.stat().st_ino, True)
    assert path.stat().st_ino in dict(synced)
