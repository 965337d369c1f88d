"""Checkpointers that are open together resume at one step."""

import contextlib
import shutil

import pytest
import torch

from elasticd.trainer import Checkpointer, CheckpointError, load
from tests.unit.trainer.checkpoint.helpers import Training


class Crash(Exception):
    pass


def counter():
    return torch.nn.ParameterList([torch.zeros(1)])


def run(directory, until, order="a c A C", crash=False, restore_order="ac"):
    """In `order`, a lower-case letter updates a model, and its capital reports the step."""
    models = {"a": counter(), "c": counter()}
    with (
        contextlib.suppress(Crash),
        Checkpointer(directory / "actor", {"model": models["a"]}, checkpoint_every=3) as actor,
        Checkpointer(directory / "critic", {"model": models["c"]}, checkpoint_every=5) as critic,
    ):
        checkpointers = {"a": actor, "c": critic}
        starts = {name: checkpointers[name].restore() for name in restore_order}
        found = [starts["a"], starts["c"], *(model[0].item() for model in models.values())]
        for step in range(starts["a"], until):
            for letter in order.split():
                if letter.islower():
                    models[letter][0].data += 1
                else:
                    checkpointers[letter.lower()].step_done(step + 1)
        if crash:
            raise Crash
    return found


@pytest.mark.parametrize("restore_order", ["ac", "ca"])
@pytest.mark.parametrize("order", ["a c A C", "a A c C", "c C a A", "a c C A"])
def test_both_resume_where_the_primary_saved(tmp_path, order, restore_order):
    run(tmp_path, 7, order, crash=True)
    assert run(tmp_path, 11, order, True, restore_order) == [6] * 4
    assert run(tmp_path, 13, order, False, restore_order) == [9] * 4
    assert run(tmp_path, 13, order, False, restore_order) == [13] * 4
    assert load(tmp_path / "critic", {"model": (critic := counter())}) == critic[0].item() == 13


def save_alone(directory, steps):
    model = counter()
    with Checkpointer(directory, {"model": model}, checkpoint_every=1) as checkpointer:
        for step in steps:
            model[0].data.fill_(step)
            checkpointer.step_done(step)


def test_directories_that_were_written_separately_resume_at_a_common_step_or_not_at_all(tmp_path):
    save_alone(tmp_path / "actor", [4, 8])
    save_alone(tmp_path / "critic", [4, 5])
    with pytest.raises(CheckpointError, match=r"resumed at step 8, and that of .*critic at step 5"):
        run(tmp_path, 20)
    shutil.rmtree(tmp_path / "actor" / "step-00000008")
    assert run(tmp_path, 20) == [4] * 4


def test_a_secondary_that_does_not_train_may_read_another_run(tmp_path):
    save_alone(tmp_path / "teacher", [500])
    for until in (2, 4):
        student, teacher = Training(), counter()
        with (
            Checkpointer(tmp_path / "student", student.state) as checkpointer,
            Checkpointer(tmp_path / "teacher", {"model": teacher}) as reader,
        ):
            start = checkpointer.restore()
            assert (start, reader.restore(), teacher[0].item()) == (until - 2, 500, 500)
            for step in range(start, until):
                student.step()
                checkpointer.step_done(step + 1)


def test_a_secondary_that_saves_the_best_model_does_not_set_training_back(tmp_path):
    def train(until):
        training = Training()
        with (
            contextlib.suppress(Crash),
            Checkpointer(tmp_path / "last", training.state, checkpoint_every=2) as last,
            Checkpointer(tmp_path / "best", {"model": training.model}, checkpoint_every=1) as best,
        ):
            start = last.restore()
            best.restore()
            for step in range(start + 1, until + 1):
                training.step()
                last.step_done(step)
                if step == 2:
                    best.step_done(step)
            raise Crash
        return training

    train(6)
    train(8).assert_equals(Training().run(tmp_path / "straight", 8))


def test_an_optimizer_may_be_saved_separately_from_its_model(tmp_path):
    def train(until):
        training = Training()
        model = {"model": training.state.pop("model")}
        with (
            Checkpointer(tmp_path / "optimizer", training.state) as first,
            Checkpointer(tmp_path / "model", model) as second,
        ):
            start = first.restore()
            assert second.restore() == start
            for step in range(start + 1, until + 1):
                training.step()
                first.step_done(step)
                second.step_done(step)
        return training

    train(3)
    train(6).assert_equals(Training().run(tmp_path / "straight", 6))


def test_a_secondary_must_not_train_while_the_primary_is_idle(tmp_path):
    with (
        Checkpointer(tmp_path / "first", {"model": counter()}) as first,
        Checkpointer(tmp_path / "second", {"model": counter()}) as second,
        pytest.raises(CheckpointError, match="Close the first before this one trains"),
    ):
        first.step_done(10)
        for step in range(1, 100):
            second.step_done(step)
    assert step == 2
    assert load(tmp_path / "first", {"model": counter()}) == 10
