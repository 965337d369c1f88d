"""Any clean exit saves, and no exit saves a state under the wrong step."""

import contextlib
import sys

import pytest
import torch

from elasticd.trainer import Checkpointer, CheckpointError, load
from tests.unit.trainer.checkpoint.helpers import Training, names


def train(training, checkpointer, until):
    for step in range(checkpointer.restore(), until):
        training.step()
        checkpointer.step_done(step + 1)


def saved(directory):
    return [name for name in names(directory) if "step" in name]


@pytest.mark.parametrize(("code", "is_saved"), [(0, True), (None, True), (1, False), ("no", False)])
def test_only_a_successful_sys_exit_saves(tmp_path, code, is_saved):
    training = Training()
    with pytest.raises(SystemExit), Checkpointer(tmp_path, training.state) as checkpointer:
        train(training, checkpointer, 3)
        sys.exit(code)
    assert saved(tmp_path) == ["step-00000003"] * is_saved


@pytest.mark.parametrize(("error", "is_saved"), [(ValueError, False), (KeyboardInterrupt, True)])
def test_close_in_a_finally_block_saves_only_after_a_deliberate_end(tmp_path, error, is_saved):
    training = Training()
    checkpointer = Checkpointer(tmp_path, training.state)
    with contextlib.suppress(error):
        try:
            train(training, checkpointer, 3)
            raise error
        finally:
            checkpointer.close()
    assert saved(tmp_path) == ["step-00000003"] * is_saved


def test_a_run_within_an_except_block_saves_at_close(tmp_path):
    try:
        raise MemoryError
    except MemoryError:
        training = Training()
        train(training, checkpointer := Checkpointer(tmp_path, training.state), 3)
        checkpointer.close()
    assert saved(tmp_path) == ["step-00000003"]


def test_a_break_before_step_done_saves_an_after_step_directory(tmp_path, caplog):
    training = Training()
    with Checkpointer(tmp_path, training.state, checkpoint_every=2) as checkpointer:
        train(training, checkpointer, 3)
        training.step()
    assert names(tmp_path) == ["after-step-00000003", "step-00000002"]
    assert "call step_done before leaving the loop" in caplog.text
    load(tmp_path / "after-step-00000003", (loaded := Training()).state)
    loaded.assert_equals(training)
    with pytest.raises(CheckpointError, match="after-step-00000003 to read it"):
        load(tmp_path, loaded.state)
    Training().run(tmp_path, 4).assert_equals(training)
    assert load(tmp_path, loaded.state) == 4


def test_restore_refuses_a_directory_with_only_an_after_step_state(tmp_path):
    training = Training()
    with Checkpointer(tmp_path, training.state) as checkpointer:
        train(training, checkpointer, 3)
        training.step()
    with pytest.raises(CheckpointError, match="left its last state in after-step-00000003"):
        Training().run(tmp_path, 4)


def test_the_optimizer_of_another_model_does_not_count(tmp_path):
    training = Training()
    with Checkpointer(tmp_path, training.state) as checkpointer:
        train(training, checkpointer, 3)
        Training().step()
    assert names(tmp_path) == ["step-00000003"]


def test_weights_that_are_not_finite_stop_the_script_and_keep_the_last_good_step(tmp_path):
    training = Training()
    with (
        pytest.raises(CheckpointError, match="not finite at step 3"),
        Checkpointer(tmp_path, training.state, checkpoint_every=1, keep=1) as checkpointer,
    ):
        train(training, checkpointer, 2)
        torch.nn.init.constant_(training.model[0].weight, torch.nan)
        for step in range(3, 100):
            checkpointer.step_done(step)
    assert step <= 5
    assert saved(tmp_path) == ["step-00000002"]


def test_a_frozen_mask_may_be_infinite(tmp_path):
    model = torch.nn.ParameterList([torch.full((2, 2), -torch.inf).triu(1)]).requires_grad_(False)
    with Checkpointer(tmp_path, {"model": model}) as checkpointer:
        checkpointer.step_done(1)
    assert names(tmp_path) == ["step-00000001"]
