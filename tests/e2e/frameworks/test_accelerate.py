"""The commands of docs/how-to/frameworks/accelerate.md, and the real `accelerate launch`."""

import pytest

from tests import frameworks
from tests.accelerate_runs import first_steps, kill_when_paused, start_with_pauses, worker_variables
from tests.harness import BIN, ROOT, free_port, run

pytestmark = pytest.mark.full

EXAMPLE = ROOT / "examples" / "accelerate_loop"
WEIGHTS = "out/final/model.safetensors"
FSDP2 = """\
distributed_type: FSDP
mixed_precision: bf16
num_processes: 2
dynamo_config: {dynamo_backend: INDUCTOR, dynamo_mode: max-autotune}
fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false, fsdp_min_num_params: 7}
parallelism_config: {parallelism_config_cp_size: 2}
"""


def page_command(launcher, last_of_script):
    (launcher.folder / "examples").symlink_to(ROOT / "examples")
    commands = frameworks.commands("accelerate.md")
    return next(words for words in commands if any(w.endswith(last_of_script) for w in words))


def test_a_killed_loop_repeats_one_step_and_ends_as_the_unedited_one(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    torchrun = [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", free_port()]
    script = [EXAMPLE / "before.py", "--output_dir", "out"]
    done = run(*torchrun, *script, cwd=folder, env={"ACCELERATE_USE_CPU": "true"})
    assert done.returncode == 0, done.stderr

    # An epoch has 8 steps, the last of one batch. The script saves at every tenth step.
    snapshot_steps = {
        "step 3": 2,
        "step 13": 12,
        "step 16": 15,
        "step 17": 16,
        "after save 20": 19,
        "before save 30": 29,
    }
    agent = start_with_pauses(launcher, page_command(launcher, "after.py"), snapshot_steps)
    for attempt, (place, step) in enumerate(snapshot_steps.items()):
        if place == "before save 30":  # rank 0 writes all of its files, and rank 1 none
            agent.until((launcher.folder / "out/step_30/random_states_0.pkl").exists)
        kill_when_paused(launcher, attempt, step)
    agent.wait()
    assert first_steps(launcher) == [1, 3, 13, 16, 17, 21, 30]
    assert len(list(launcher.folder.glob("out/step_30.*.incomplete"))) == 1
    assert (launcher.folder / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()


def test_an_unedited_loop_resumes_from_its_folder(launcher):
    agent = start_with_pauses(launcher, page_command(launcher, "before.py"), ["step 15"])
    kill_when_paused(launcher, attempt=0)
    agent.wait()
    assert first_steps(launcher) == [1, 11]


def test_a_worker_gets_the_environment_of_accelerate_launch(tmp_path):
    (tmp_path / "a.yaml").write_text(FSDP2)
    flags = ["--config_file", "a.yaml", "--fsdp_offload_params", "true"]
    theirs = worker_variables("accelerate launch", flags, tmp_path)
    assert (theirs["FSDP_VERSION"], theirs["PARALLELISM_CONFIG_CP_SIZE"]) == ("2", "2")
    assert worker_variables("elasticd run", flags, tmp_path) == theirs


def test_a_missing_accelerate_is_named(launcher):
    python = launcher.folder / "python"
    python.write_text(f'#!/bin/sh\nexec {BIN}/python -S "$@"')  # without its packages
    python.chmod(0o755)
    agent = launcher.start("--python", python, "--cpu", launcher.script(""))
    assert "run `pip install accelerate` there" in agent.wait(2).stderr


def test_a_launcher_in_a_wrapper_script_is_reported(launcher):
    script = launcher.script("until_file('end')")
    flags = f"--cpu --num_processes 2 --main_process_port {free_port()}"
    launcher.script(f"{BIN}/accelerate launch {flags} {script}", "wrapper.sh", prelude="")
    agent = launcher.start("--no-python", "sh", "wrapper.sh")
    agent.until(lambda: f"elasticd run {flags} {script}" in agent.stderr, "the warning")
    launcher.touch("end")
    agent.wait()
