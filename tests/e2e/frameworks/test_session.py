"""`TrainerSession` under a small trainer of plain torch."""

import json

import pytest

from tests.cluster import kill_worker
from tests.plain_trainers import (
    EVERY_STEP,
    give_orders,
    launch,
    snapshots_on_disk,
    starts,
    trained,
    wait_for_reason,
    wait_for_step,
)

pytestmark = pytest.mark.full


def test_no_step_is_lost_and_every_resume_is_exact(launcher):
    saves = {"save_every": 5}
    kills = [saves | {"kill": [0, 8]}, saves | {"kill": [0, 11], "skips_load": 1, "reloads": 1}]
    give_orders(launcher, *kills, {})
    agent = launch(launcher, "--snapshot-every", 7)
    wait_for_step(launcher, attempt=2)
    # Step 7 is a periodic snapshot. Step 10 has one because the trainer has saved it.
    assert starts(launcher) == [None, 7, 10]
    assert starts(launcher, "promised") == [None, 7, None]
    assert starts(launcher, "step") == [0, 7, 10]

    agent.ctl("checkpoint")
    assert len(list(launcher.folder.glob("out/checkpoint-*"))) == 3
    agent.ctl("restart")
    wait_for_step(launcher, attempt=3)
    assert starts(launcher)[3] == wait_for_step(launcher, attempt=2)
    assert snapshots_on_disk(launcher) == []
    assert [entry["tier"] for entry in agent.events("restored")] == ["memory"] * 3

    agent.ctl("stop")
    agent.wait(75)
    stopped_at = wait_for_step(launcher, attempt=3)
    assert snapshots_on_disk(launcher) == [stopped_at]
    assert (launcher.folder / "out" / f"checkpoint-{stopped_at}").exists()

    last = stopped_at + 3
    ends = {"steps": last, "undisturbed_steps": last}
    give_orders(launcher, *[{}] * 4, ends | {"kill": [0, "end"]}, ends)
    agent = launch(launcher, "--snapshot-every", 1000, first_attempt=4).wait()
    assert starts(launcher)[4:] == [stopped_at, last]
    assert [entry["tier"] for entry in agent.events("restored")] == ["disk", "memory"]
    assert snapshots_on_disk(launcher) == []
    expected = next(note["undisturbed"] for note in launcher.notes() if "undisturbed" in note)
    assert all(note["digest"] == expected[note["trained"] - 1] for note in trained(launcher))


def test_a_problem_with_snapshots_falls_back_to_the_trainers_checkpoints(launcher):
    attempts = [{}]
    give_orders(launcher, *attempts)
    agent = launch(launcher, *EVERY_STEP)

    def go_on(orders, end=lambda: agent.ctl("restart"), restarts=1):
        """Ends the generation, and returns the next one's start and the last step before it."""
        attempts.extend([orders] + [{}] * (restarts - 1))
        give_orders(launcher, *attempts)
        end()
        wait_for_step(launcher, len(attempts) - 1)
        start = launcher.notes(rank=0, attempt=len(attempts) - 1)[0]
        return start, trained(launcher, attempt=len(attempts) - 1 - restarts)[-1]["trained"]

    wait_for_step(launcher, attempt=0)
    # One rank fails after the model has been loaded, so all start again from the checkpoint.
    start, last = go_on({"refuse_load": True}, restarts=2)
    assert (start["restored"], start["step"]) == (None, last)
    agent.status(lambda status: "the counters have changed" in json.dumps(status))
    assert agent.events("incident") == []

    reasons = {
        "the state cannot be saved: counters.function": {"unsavable_after": 0},
        "the state lacks the StepLR": {"omits": True},
        "uses 1 of the 2 workers": {"world_size": 1},
    }
    for reason, orders in reasons.items():
        start, last = go_on(orders)
        assert start["step"] == last
        wait_for_reason(agent, reason)

    for reason, name in (("cannot be saved", "unsavable_after"), ("not finite", "nan_after")):
        first, _ = go_on({name: 3})
        wait_for_reason(agent, reason)
        wait_for_step(launcher, len(attempts) - 1, count=8)
        start, _ = go_on({}, end=lambda: kill_worker(agent))
        assert start["restored"] == first["step"] + 2

    go_on({"own": "after"})
    wait_for_reason(agent, "the script has a Checkpointer, a Progress")
    go_on({"own": "before"}, end=lambda: kill_worker(agent))
    agent.status(lambda status: "own-" in (status["checkpoint"]["directory"] or ""))
    assert len(agent.events("incident")) == 3
