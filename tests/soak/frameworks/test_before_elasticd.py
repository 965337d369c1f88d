"""A run of a real framework that began under plain Python is continued, or the launch stops."""

import json
import re
import sys

import pytest

from tests.harness import JOBS, read_lines, run


@pytest.mark.parametrize(
    ("framework", "config", "flags"),
    [
        ("huggingface", {"output_dir": "out"}, []),
        ("huggingface", {"place": "out"}, ["--checkpoint-dir", "wrong"]),
        ("lightning", {}, []),
        ("lightning", {"place": "out"}, []),
        ("accelerate", {"output_dir": "out"}, []),
    ],
    ids=["config_file", "wrong_directory", "lightning_logs", "dirpath", "save_state"],
)
def test_an_earlier_run_is_never_started_again(launcher, framework, config, flags):
    def checkpoint_files():
        paths = (path for suffix in ("ckpt", "pt", "bin") for path in folder.rglob(f"*.{suffix}"))
        return {path: path.stat().st_mtime_ns for path in paths}

    folder = launcher.folder
    (folder / "job.json").write_text(json.dumps(config))
    (folder / "steps").write_text("6")
    script = [JOBS / "before_elasticd.py", framework, "job.json"]
    run(sys.executable, *script, cwd=folder)
    (folder / "steps").write_text("9")
    before = checkpoint_files()
    assert before

    refusal = launcher.start("--profile", framework, *flags, *script).wait(1).stderr
    assert checkpoint_files() == before
    advice = re.search(r"To resume from it, pass (.*--resume-existing)", refusal)[1].split()
    (folder / "notes.jsonl").unlink()
    agent = launcher.start("--profile", framework, *flags, *advice, *script).wait()
    assert [note["step"] for note in read_lines(folder / "notes.jsonl")] == [7, 8, 9]
    assert agent.events("incident") == []
