"""TRL's stock scripts and the Trainer through real faults, with the commands of their page."""

import json
import os
import signal

import pytest

from tests import frameworks, tiny_models
from tests.cluster import Job, c10d
from tests.harness import BIN, JOBS, run

pytestmark = pytest.mark.full

# The page's commands are meant for GPUs and real data. Later flags win.
SMALL = ["--use_cpu", "--bf16", "false", "--max_length", "48", "--learning_rate", "1e-3"]
SMALL += ["--per_device_train_batch_size", "2", "--logging_steps", "1", "--disable_tqdm", "true"]
SMALL += ["--save_steps", "6", "--max_steps", "20"]  # an epoch has 8 steps
STEPS = list(range(1, 21))


class Script:
    """One of the page's commands, with its files and the result of a run under plain torchrun."""

    def __init__(self, folder, kind):
        module = ["-m", f"trl.scripts.{kind}"]
        command = next(c for c in frameworks.commands("huggingface.md") if module[1] in c)
        self.flags = command[: command.index("-m")]
        self.command = command[len(self.flags) :] + SMALL
        self.command += ["--disable_dropout", "false"] if kind == "dpo" else []
        self.folder = folder
        self.env = frameworks.offline_environment(folder) | {"OMP_NUM_THREADS": "1"}
        tiny_models.make(folder / "model", attention_dropout=0.1)
        frameworks.make_dataset(folder / "data", kind, count=60)
        torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2]
        done = run(*torchrun, *self.command, cwd=folder, env=self.env)
        assert done.returncode == 0, done.stderr
        self.env["PYTHONPATH"] = str(JOBS / "step_gate")

    def link_files(self, folder):
        for name in ("model", "data"):
            (folder / name).symlink_to(self.folder / name)

    def assert_same_result(self, folder):
        assert weights(folder) == weights(self.folder)
        assert logged(folder) == logged(self.folder)


def weights(folder):
    [path] = folder.glob("out/*.safetensors")
    return path.read_bytes()


def logged(folder):
    state = json.loads((folder / "out/checkpoint-20/trainer_state.json").read_text())
    return state["log_history"], state["total_flos"]


def steps_run(launcher):
    return [note["step"] for note in launcher.notes()]


def wait_at(launcher, agent, step, generation):
    """Waits until rank 0 is held after `step`, and the step before it has its snapshot."""
    agent.until(lambda: launcher.notes(step=step, attempt=generation), f"step {step}")
    return agent.status(lambda status: status["checkpoint"]["memory_step"] == step - 1)


def kill_rank_1(agent):
    os.kill(agent.running()[1], signal.SIGKILL)


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("sft"), "sft")


def test_sft_with_lora_repeats_one_step_at_a_kill_and_none_at_a_planned_stop(launcher, sft):
    sft.link_files(launcher.folder)
    launcher.touch("hold-11-in-1")
    launcher.touch("hold-14-in-2")
    agent = launcher.start(*sft.flags, *sft.command, env=sft.env)
    wait_at(launcher, agent, 11, generation=1)
    agent.warm()
    kill_rank_1(agent)
    wait_at(launcher, agent, 14, generation=2)
    assert agent.nth("generation", 2)["start"] == "warm"
    agent.process.terminate()
    agent.status(lambda status: "stop" in status["job"]["reason"])
    (launcher.folder / "hold-14-in-2").unlink()
    agent.wait(75)
    assert steps_run(launcher)[-1] < 20
    launcher.start(*sft.flags, *sft.command, env=sft.env).wait()
    assert sorted(steps_run(launcher)) == sorted([*STEPS, 11])
    sft.assert_same_result(launcher.folder)


def test_dpo_repeats_one_step_at_a_kill(launcher, tmp_path_factory):
    dpo = Script(tmp_path_factory.mktemp("dpo"), "dpo")
    dpo.link_files(launcher.folder)
    launcher.touch("hold-10-in-1")
    agent = launcher.start(*dpo.flags, *dpo.command, env=dpo.env)
    wait_at(launcher, agent, 10, generation=1)
    kill_rank_1(agent)
    agent.wait()
    assert steps_run(launcher) == sorted([*STEPS, 10])
    dpo.assert_same_result(launcher.folder)


def test_the_trainer_resumes_from_a_peer_after_the_loss_of_a_node(launcher, sft):
    sft.link_files(launcher.folder)
    launcher.touch("hold-11-in-1")
    job = Job(launcher, [*sft.flags, "--nproc-per-node", 1, "--nnodes", 2, *c10d()], sft.command)
    job.start("a", env=sft.env).status(lambda status: status["job"]["leader"])
    job.start("b", env=sft.env)
    wait_at(launcher, job["a"], 11, generation=1)
    job["a"].status(lambda status: status["checkpoint"]["replica_step"] == 10)
    job.kill("b")
    job.start("c", env=sft.env)
    job["c"].wait()
    job["a"].wait()
    assert steps_run(launcher) == sorted([*STEPS, 11])
    assert job["a"].nth("recovered", 1)["tier"] == "peer"
    sft.assert_same_result(launcher.folder)
