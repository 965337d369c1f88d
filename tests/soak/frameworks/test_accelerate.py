"""`ElasticLoop` in further set-ups, and every config file of TRL beside `accelerate launch`."""

import pytest

from tests.accelerate_runs import first_steps, kill_when_paused, start_with_pauses, worker_variables
from tests.harness import BIN, JOBS

TRL_CONFIGS = sorted(BIN.parent.glob("lib/python*/site-packages/trl/accelerate_configs/*.yaml"))
SCRIPT = JOBS / "accelerate_setups.py"
FSDP2 = "--use_fsdp --fsdp_version 2 --fsdp_cpu_ram_efficient_loading false --fsdp_state_dict_type"
SETUPS = {
    "scaler": ("--cpu", "scaler automatic"),
    "dispatcher": ("--cpu", "dispatch"),
    "stateful loader": ("--cpu", "stateful"),
    "three ranks": ("--cpu --nproc-per-node 3", ""),
    "fsdp2": (f"{FSDP2} SHARDED_STATE_DICT", "sharded"),
    "fsdp2 with full folders": (f"{FSDP2} FULL_STATE_DICT", "sharded"),
    "zero 2": ("--use_deepspeed --zero_stage 2", "sharded"),
    "zero 3": ("--use_deepspeed --zero_stage 3", "sharded automatic"),
}


def start(launcher, flags, words, pauses=()):
    """Runs the undisturbed loop to its end, and then starts the one with `ElasticLoop`."""
    launcher.start(*flags.split(), SCRIPT, *words.split(), "--output_dir", "a", workers=2).wait()
    return start_again(launcher, flags, words, pauses)


def start_again(launcher, flags, words, pauses=()):
    own_flags = [*flags.split(), "--profile", "accelerate", "--snapshot-every", 1]
    script = [SCRIPT, *words.split(), "--loop", "--output_dir", "out"]
    return start_with_pauses(launcher, [*own_flags, *script], pauses)


def assert_equal_weights(launcher):
    first, second = (launcher.folder / f"digest-{has_loop}-1" for has_loop in (False, True))
    assert first.read_text() == second.read_text()


@pytest.mark.parametrize("name", SETUPS)
def test_a_resume_from_a_snapshot_or_a_folder_is_exact(launcher, name):
    snapshot_steps = {"step 3": 2, "step 5": 4, "after save 6": 5}
    agent = start(launcher, *SETUPS[name], snapshot_steps)
    for attempt, step in enumerate(snapshot_steps.values()):
        kill_when_paused(launcher, attempt, step)
    agent.wait()
    assert first_steps(launcher) == [1, 3, 5, 7]
    assert_equal_weights(launcher)


def test_a_loop_that_accumulates_by_hand_is_snapshotted_only_after_its_steps(launcher):
    agent = start(launcher, "--cpu", "by-hand", ["after save 6", "step 10"])
    kill_when_paused(launcher, 0, 5)
    kill_when_paused(launcher, 1, 10)
    agent.wait()
    assert_equal_weights(launcher)


def test_a_folder_that_rank_0_saves_alone_is_resumed(launcher):
    agent = start_again(launcher, "--cpu", "rank-0 hook", ["step 8"])  # the hook: no snapshots
    kill_when_paused(launcher, 0)
    agent.wait()
    assert first_steps(launcher) == [1, 7]


def test_a_planned_stop_saves_a_folder_and_loses_no_step(launcher):
    agent = start(launcher, "--cpu", "", ["step 4"])
    launcher.notes(1, paused=True)
    agent.process.terminate()
    agent.until(lambda: agent.events("stop_requested") or "stop" in agent.stderr)
    launcher.touch("go on")
    agent.wait(75)
    start_again(launcher, "--cpu", "").wait()
    assert [note["trained"] for note in launcher.notes(rank=0)] == list(range(1, 13))
    assert_equal_weights(launcher)


def test_with_a_hook_of_save_state_the_job_says_why_it_relies_on_the_folders(launcher):
    agent = start(launcher, "--cpu", "hook", ["step 5"])
    launcher.notes(1, paused=True)
    agent.until(lambda: "a hook of save_state" in agent.ctl("status"))
    kill_when_paused(launcher, 0)
    agent.wait()
    assert first_steps(launcher) == [1, 4]
    assert_equal_weights(launcher)


@pytest.mark.parametrize("path", TRL_CONFIGS, ids=lambda path: path.stem)
def test_a_worker_gets_the_environment_of_accelerate_launch(path, tmp_path):
    theirs = worker_variables("accelerate launch", ["--config_file", path], tmp_path)
    ours = worker_variables("elasticd run", ["--config_file", path], tmp_path)
    assert theirs["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert ours == {"WORLD_SIZE": "1"} | theirs  # Accelerate gives one process no rank
