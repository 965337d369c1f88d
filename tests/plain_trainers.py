"""Starts and observes jobs of jobs/plain_trainer.py."""

import json

from tests.harness import JOBS, replace_text

PROFILE = ["--profile", "huggingface", "--checkpoint-dir", "out"]
SCRIPT = JOBS / "plain_trainer.py"
EVERY_STEP = ["--snapshot-every", 1, "--max-restarts", 30]


def give_orders(launcher, *orders):
    replace_text(launcher.folder / "orders.json", json.dumps(orders))


def launch(launcher, *flags, first_attempt=0, workers=2):
    env = {"FIRST_ATTEMPT": str(first_attempt)}
    (launcher.folder / "may-die").unlink(missing_ok=True)
    agent = launcher.start(*PROFILE, *flags, SCRIPT, workers=workers, env=env)
    agent.warm()
    launcher.touch("may-die")
    return agent


def starts(launcher, field="restored"):
    return [note[field] for note in launcher.notes(rank=0) if "restored" in note]


def trained(launcher, **matching):
    return [note for note in launcher.notes(**matching) if "trained" in note]


def wait_for_step(launcher, attempt, count=3):
    """Returns the step that the attempt has reached, once it has trained `count` steps."""
    launcher.agents[-1].until(lambda: len(trained(launcher, attempt=attempt)) >= count, "steps")
    return trained(launcher, attempt=attempt)[-1]["trained"]


def snapshot_root(launcher):
    return next(launcher.folder.glob("**/_elasticd"))


def snapshots_on_disk(launcher):
    return sorted(int(path.name[5:]) for path in launcher.folder.glob("**/*-*/step-*"))


def wait_for_reason(agent, text):
    """Waits until the status gives this reason for having no snapshots."""
    agent.status(lambda status: text in json.dumps(status["checkpoint"]["snapshots"]))
