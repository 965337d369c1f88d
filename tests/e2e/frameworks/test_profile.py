"""What the agent does under `--profile`, with small trainers in place of the frameworks."""

import json
import shutil

import pytest

from tests.harness import JOBS

# Without torch. It has no resume flag, and saves in a directory that only the script names.
NO_FLAGS_SCRIPT = """
    import argparse
    from pathlib import Path

    from elasticd.agent.runtime.ipc.profile import ResumePoint
    from elasticd.trainer.frameworks.session import TrainerSession

    note(args=sys.argv[1:])
    argparse.ArgumentParser().parse_args()
    directory = Path("real").absolute()
    path = ResumePoint.from_environment().checkpoint_for(directory, is_first_call=True)
    step = int(path.rpartition("-")[2]) if path else 0
    session = TrainerSession({}, str(directory))
    session.start_without_snapshots(step, "as ordered")
    note(resumed=step)
    until_file(f"save-{step}")
    session.step_done(step + 10)
    with session.saving(step + 10):
        (checkpoint := directory / f"checkpoint-{step + 10}").mkdir(parents=True)
        for name in ("pytorch_model.bin", "optimizer.pt", "scheduler.pt", "trainer_state.json"):
            (checkpoint / name).write_text("[1]")
    sys.exit(3 if step < 20 else 0)
"""


def test_a_script_without_flags_is_resumed_in_its_own_directory(launcher):
    script = launcher.script(NO_FLAGS_SCRIPT)
    command = ["--profile", "huggingface", "--snapshot-every", 0, "--max-restarts", 2, script]
    agent = launcher.start(*command)
    assert agent.nth("snapshots", 1)["reason"] == "--snapshot-every is 0"
    assert "off: --snapshot-every is 0" in agent.ctl("status")
    for step in (0, 10, 20):
        launcher.touch(f"save-{step}")
    agent.wait()
    notes = launcher.notes()
    flags = ["--resume_from_checkpoint", f"{launcher.folder}/real/checkpoint-10"]
    assert [note["args"] for note in notes if "args" in note] == [[], flags, [], []]
    assert [note["resumed"] for note in notes if "resumed" in note] == [0, 10, 20]
    assert len(agent.events("incident")) == 2
    assert f"{launcher.folder}/real/checkpoint-30" in agent.ctl("checkpoints")

    # Without its run marker, the same directory holds a run from before elasticd.
    shutil.rmtree(launcher.folder / "trainer_output", ignore_errors=True)
    (launcher.folder / ".trainer_output.elasticd.json").unlink()
    (launcher.folder / "save-0").unlink()
    advice = ["--checkpoint-dir", f"{launcher.folder}/real", "--resume-existing"]
    assert " ".join(advice) in launcher.start(*command).wait(1).stderr
    launcher.touch("save-30")
    launcher.start(*advice, *command).wait()
    assert (launcher.folder / "real/checkpoint-40").exists()


@pytest.mark.full
def test_the_life_of_a_runs_snapshots(launcher):
    def start(*flags, **orders):
        (launcher.folder / "orders.json").write_text(json.dumps([orders]))
        own = ["--profile", "huggingface", "--checkpoint-dir", "out", "--snapshot-every", 1]
        return launcher.start(*own, *flags, JOBS / "plain_trainer.py")

    out = launcher.folder / "out"
    failed = start("--max-restarts", 0, save_every=10, **{"raise": 26}).wait(1)
    listed = json.loads(failed.ctl("checkpoints", "--json"))["checkpoints"]
    steps = [(entry["kind"], entry["step"]) for entry in listed]
    assert steps == [("trainer", 10), ("trainer", 20), ("snapshot", 25)]
    assert "restores the snapshot of step 25" in start("--dry-run").wait().stdout

    agent = start()
    assert agent.nth("restored", 1)["step"] == 25
    assert f"from the snapshot of step 25, or else from {out}/checkpoint-20" in agent.stderr
    saved = agent.status(lambda status: status["job"]["step"] > 26)["checkpoint"]
    assert (saved["snapshots"], saved["durable_step"]) == ({"on": True, "reason": None}, 25)
    step = json.loads(agent.ctl("checkpoint", "--json"))["step"]
    assert (out / f"checkpoint-{step}").exists()
    agent.ctl("pause")
    for checkpoint in set(out.glob("checkpoint-*")) - {out / "checkpoint-10"}:
        shutil.rmtree(checkpoint)
    (launcher.folder / "orders.json").write_text(json.dumps([{"steps": 14}]))
    agent.ctl("resume", "--timeout", 0)
    assert agent.wait().events("restored")[-1]["step"] == 10
    assert not (out / "_elasticd").exists()
