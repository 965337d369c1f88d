"""More set-ups and faults of the Trainer."""

import json

import pytest

from tests.cluster import Job, c10d
from tests.e2e.frameworks.test_huggingface import kill_rank_1, steps_run, wait_at
from tests.e2e.jobs.huggingface_replay import check, check_on_ranks
from tests.frameworks import offline_environment
from tests.harness import JOBS, ROOT


@pytest.mark.parametrize(
    "setups",
    [
        ["workers", "persistent workers", "unseeded sampler", "by length"],
        ["fsdp2 with lora", "fsdp2 with a synced reference"],
        ["zero1 with lora", "zero2 with a synced reference", "zero3"],
    ],
    ids=["ddp", "fsdp2", "zero"],
)
def test_two_ranks_are_restored_exactly_after_every_step(tmp_path, setups):
    check_on_ranks(tmp_path, 2, *setups)


def test_precomputed_log_probabilities_are_restored_exactly(tmp_path):
    """It has one rank, because TRL cannot share its cache of a dataset that is only in memory."""
    check("precomputed reference", tmp_path)


@pytest.mark.parametrize("setup", ["kto", "reward"])
def test_other_trainers_of_trl_are_restored_exactly(tmp_path, setup):
    check(setup, tmp_path)


@pytest.mark.parametrize("setup", ["fsdp2", "zero2"])
def test_a_sharded_trainer_repeats_one_step_at_a_kill(launcher, setup):
    launcher.touch("hold-6-in-1")
    env = offline_environment(launcher.folder)
    env["PYTHONPATH"] = f"{JOBS / 'step_gate'}:{ROOT}"
    flags = ["--profile", "huggingface", "--checkpoint-dir", "out", "--snapshot-every", 1]
    agent = launcher.start(*flags, JOBS / "huggingface_sharded.py", setup, workers=2, env=env)
    wait_at(launcher, agent, 6, generation=1)
    kill_rank_1(agent)
    agent.wait()
    assert steps_run(launcher) == [1, 2, 3, 4, 5, 6, 6, 7, 8]
    for rank in (0, 1):
        found, expected = (launcher.folder / f"{run}-{rank}.json" for run in ("out", "undisturbed"))
        assert json.loads(found.read_text()) == json.loads(expected.read_text())


@pytest.mark.parametrize(
    "trainer",
    [
        "setups.plain('out', **often)",
        "setups.fsdp2(functools.partial(setups.sft, **often), pathlib.Path('out'))",
    ],
    ids=["ddp", "fsdp2"],
)
def test_the_trainer_goes_on_without_a_lost_node(launcher, trainer):
    launcher.touch("hold-6-in-1")
    env = offline_environment(launcher.folder) | {"PYTHONPATH": f"{JOBS / 'step_gate'}:{ROOT}"}
    script = launcher.folder / "train.py"
    script.write_text(
        "import functools, pathlib\n"
        "from tests.e2e.jobs import huggingface_setups as setups\n"
        "setups.WORLD_SIZE = 2  # the dataset keeps its size\n"
        "often = {'save_steps': 7, 'logging_steps': 1}\n"
        f"{trainer}.train()\n"
    )
    flags = ["--profile", "huggingface", "--checkpoint-dir", "out", "--snapshot-every", 1]
    job = Job(launcher, [*flags, "--nproc-per-node", 1, "--nnodes", "1:2", *c10d()], [script])
    job.start("a", env=env).status(lambda status: status["job"]["leader"])
    job.start("b", env=env)
    wait_at(launcher, job["a"], 6, generation=1)
    job["a"].status(lambda status: status["checkpoint"]["replica_step"] == 5)
    job.kill("b")
    job["a"].wait()
    assert steps_run(launcher) == sorted([*range(1, 15), 6])  # an epoch now has 7 steps, not 4
    state = json.loads((launcher.folder / "out/checkpoint-14/trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"]] == list(range(1, 15))
    assert state["epoch"] == 2
