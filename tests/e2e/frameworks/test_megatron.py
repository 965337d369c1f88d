"""Follows the page for Megatron, with the training loop and the checkpoints of `megatron-core`."""

import os
import signal

import pytest

from tests import frameworks, megatron

pytestmark = pytest.mark.full


def start(launcher, *script_flags, workers):
    (command,) = frameworks.commands("megatron.md")
    command[command.index("--nproc-per-node") + 1] = workers
    command[command.index("pretrain_gpt.py")] = megatron.SCRIPT
    flags = [*megatron.FLAGS, "--distributed-backend", "gloo", *script_flags]
    return launcher.start(*command, *flags, env=megatron.environment())


def test_a_kill_that_truncates_the_latest_train_state_resumes_with_the_optimizer(launcher):
    resets = ["--no-load-optim", "--no-load-rng", "--override-ckpt-iteration", 0]
    agent = start(launcher, *resets, workers=2)
    launcher.notes(2, step=8)
    os.truncate(launcher.folder / "checkpoints" / "latest_train_state.pt", 100)
    megatron.kill_after_step_8(launcher)
    agent.wait()
    megatron.check_resumed_at_step_6(launcher)
    assert [incident["ranks"] for incident in agent.events("incident")] == [[0]]


def test_a_run_that_saves_no_optimizer_is_not_resumed(launcher):
    agent = start(launcher, "--no-save-optim", workers=1)
    os.kill(launcher.notes(1, step=8)[0]["pid"], signal.SIGKILL)
    assert "it has no optimizer state, as with --no-save-optim" in agent.wait(1).stderr
    assert not launcher.notes(attempt=1)
