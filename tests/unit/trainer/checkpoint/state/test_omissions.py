"""State that a step uses and that the Checkpointer was not given."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from elasticd.trainer import Checkpointer, CheckpointError, ElasticSampler, leave_out

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def training_objects():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 5)]
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": lr_scheduler.SequentialLR(optimizer, phases, [3]),
        "plateau": lr_scheduler.ReduceLROnPlateau(optimizer),
        "sampler": ElasticSampler(10, 2),
    }


def first_step(directory, objects, state):
    with Checkpointer(directory, state) as checkpointer:
        objects["sampler"].local_batch(checkpointer.restore())
        objects["model"](torch.ones(2)).sum().backward()
        objects["optimizer"].step()
        checkpointer.step_done(1)
    return [path.name for path in directory.glob("step-*")] == ["step-00000001"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model", "the module whose parameters AdamW updates"),
        ("optimizer", "the AdamW"),
        ("scheduler", "the LinearLR and the SequentialLR and the StepLR"),
        ("plateau", "the ReduceLROnPlateau"),
        ("sampler", "the ElasticSampler"),
    ],
)
def test_an_omission_is_an_error_at_the_first_step_unless_it_is_declared(tmp_path, name, message):
    objects = training_objects()
    state = {key: value for key, value in objects.items() if key != name}
    with pytest.raises(CheckpointError, match=f"the state lacks {message}, so .*leave_out"):
        first_step(tmp_path, objects, state)
    leave_out(objects[name])
    assert first_step(tmp_path, objects, state)


def test_a_grad_scaler_must_be_saved_if_it_is_enabled(tmp_path):
    objects = training_objects()
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    assert first_step(tmp_path / "a", objects, objects)
    scaler = torch.amp.GradScaler("cpu")
    try:
        with pytest.raises(CheckpointError, match="lacks the GradScaler"):
            first_step(tmp_path / "b", objects, objects)
        assert first_step(tmp_path / "b", objects, objects | {"scaler": scaler})
    finally:
        leave_out(scaler)  # it may outlive this test


def test_what_a_users_object_saves_is_not_missing(tmp_path):
    objects = training_objects()

    class AppState:
        def state_dict(self):
            return {name: value.state_dict() for name, value in objects.items()}

        def load_state_dict(self, state):
            raise NotImplementedError

    assert first_step(tmp_path, objects, {"app": AppState()})


def test_what_another_open_checkpointer_saves_is_not_missing(tmp_path):
    objects = training_objects()
    others = {name: objects[name] for name in ("scheduler", "sampler")}
    with Checkpointer(tmp_path / "others", others) as checkpointer:
        checkpointer.restore()
        state = {name: value for name, value in objects.items() if name not in others}
        assert first_step(tmp_path / "a", objects, state)


def test_an_earlier_stage_and_a_schedule_without_state_are_not_missing(tmp_path):
    earlier = training_objects()
    assert first_step(tmp_path / "a", earlier, earlier)
    model, sampler = earlier["model"], ElasticSampler(10, 5)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.param_groups[0]["initial_lr"] = 0.1
    objects = {"model": model, "optimizer": optimizer, "sampler": sampler}
    assert first_step(tmp_path / "b", objects, {"model": model, "sampler": sampler})
