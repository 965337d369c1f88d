"""`TrainerSession` under a small trainer of plain torch."""

import json

from tests.harness import JOBS


def give_orders(launcher, *orders):
    (launcher.folder / "orders.json").write_text(json.dumps(orders))


def launch(launcher, *flags, every=1, workers=2):
    profile = ["--profile", "huggingface", "--checkpoint-dir", "out", "--max-restarts", 20]
    interval = ["--snapshot-every", every] if every else []
    script = JOBS / "plain_trainer.py"
    return launcher.start(*profile, *interval, *flags, script, workers=workers)


def starts(launcher, field="restored"):
    return [note[field] for note in launcher.notes(rank=0) if "restored" in note]


def trained(launcher, **matching):
    return [note for note in launcher.notes(**matching) if "trained" in note]


def wait_for_step(launcher, attempt, count=3):
    """Returns the step that the attempt has reached, once it has trained `count` steps."""
    launcher.agents[-1].until(lambda: len(trained(launcher, attempt=attempt)) >= count, "steps")
    return trained(launcher, attempt=attempt)[-1]["trained"]


def snapshots_on_disk(launcher):
    return sorted(int(path.name[5:]) for path in launcher.folder.glob("out/_elasticd/**/step-*"))


def test_no_step_is_lost_and_every_resume_is_exact(launcher):
    saves = {"save_every": 5}
    give_orders(
        launcher,
        saves | {"kill": [0, 8]},
        saves | {"kill": [0, 11], "skips_load": True, "reloads": True},
        {},
    )
    agent = launch(launcher)
    wait_for_step(launcher, attempt=2)
    assert starts(launcher) == [None, 7, 10]
    assert starts(launcher, "promised") == [None, 7, None]
    assert starts(launcher, "step") == [0, 7, 10]

    agent.ctl("checkpoint")
    assert len(list(launcher.folder.glob("out/checkpoint-*"))) == 3
    agent.ctl("restart")
    wait_for_step(launcher, attempt=3)
    assert snapshots_on_disk(launcher) == []
    agent.ctl("stop")
    agent.wait(75)
    stopped_at = wait_for_step(launcher, attempt=3)
    assert snapshots_on_disk(launcher) == [stopped_at]
    assert (launcher.folder / "out" / f"checkpoint-{stopped_at}").exists()
