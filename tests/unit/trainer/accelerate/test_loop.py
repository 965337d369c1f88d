"""`ElasticLoop` in one process and without an agent, where only the folders hold its state."""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

from elasticd.agent.runtime.ipc.accelerate_manifest import AccelerateManifest
from elasticd.trainer.accelerate import ElasticLoop, accelerate_private, folders, state


def reset_accelerate():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    reset_accelerate()


class Script:
    """An epoch has 5 batches, and so 3 steps."""

    def __init__(self, is_automatic=False):
        reset_accelerate()
        torch.manual_seed(0)
        project = ProjectConfiguration(".", automatic_checkpoint_naming=is_automatic)
        self.accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, project_config=project
        )
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
        loader = DataLoader(torch.randn(10, 4), batch_size=2, shuffle=True)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(
            model, torch.optim.Adam(model.parameters()), loader
        )

    def train_on(self, batch):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(batch).square().sum())
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, *resume, out="out", max_batches=None, reads_sample=False):
        """Returns the epoch and the number of each step, and the final weights."""
        loop, steps = ElasticLoop(self.accelerator, self.loader, *resume), []
        if reads_sample:
            next(iter(self.loader))
        for epoch in loop.epochs(3):
            for batch in loop.batches():
                self.train_on(batch)
                if self.accelerator.sync_gradients:
                    steps.append((epoch, loop.step))
                    self.accelerator.save_state(f"{out}/step_{loop.step}")
                if loop.batches_done == max_batches:
                    break
            self.accelerator.save_state(f"{out}/epoch_{epoch}")
        return steps, self.model[1].weight.tolist()


@pytest.mark.parametrize(("folder", "step"), [("step_4", 4), ("step_6", 6), ("epoch_0", 3)])
def test_a_resume_from_a_folder_is_exact(folder, step):
    steps, weights = Script().train()
    assert steps == [(index // 3, index + 1) for index in range(9)]
    assert Script().train(f"out/{folder}", out="again") == (steps[step:], weights)


def test_a_sample_that_the_script_reads_does_not_use_up_the_position():
    steps, weights = Script().train(reads_sample=True)
    assert Script().train("out/step_4", out="again", reads_sample=True) == (steps[4:], weights)


def test_the_loop_changes_nothing_in_an_undisturbed_run():
    script = Script()
    for _ in range(3):
        for batch in script.loader:
            script.train_on(batch)
    assert Script().train()[1] == script.model[1].weight.tolist()


def test_an_epoch_that_was_left_early_is_not_continued():
    steps, weights = Script().train(max_batches=4)
    assert Script().train("out/epoch_0", out="again", max_batches=4) == (steps[2:], weights)


def test_automatic_naming_goes_on_after_the_existing_folders():
    steps, weights = Script(is_automatic=True).train()
    assert Script(is_automatic=True).train("checkpoints/checkpoint_1") == (steps[2:], weights)


@pytest.mark.parametrize(
    ("resume", "first"),
    [(["step_4"], (1, 5)), (["epoch_1"], (2, 7)), (["checkpoint_0", 2], (0, 3))],
)
def test_a_folder_that_was_saved_without_the_loop_resumes_at_its_step(resume, first):
    Script().accelerator.save_state(resume[0])
    steps, _ = Script().train(*resume)
    assert (steps[0], steps[-1]) == (first, (2, 9))


def test_a_position_file_cannot_run_code():
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, ("made",)

    Script().train()
    torch.save(MakesDirectory(), "out/step_4/elasticd_position_0.pkl")
    with pytest.raises(pickle.UnpicklingError):
        Script().train("out/step_4")
    assert not os.path.exists("made")


@pytest.mark.parametrize("saving_ranks", [1, 2])
def test_the_manifest_asks_only_for_the_ranks_that_save(saving_ranks):
    ranks = [SimpleNamespace(process_index=rank, num_processes=2) for rank in range(2)]
    writers = [folders.PositionWriter(rank) for rank in ranks[:saving_ranks]]
    paths = [Path(f"step_{step}") for step in range(1, 5)]
    for step, path in enumerate(paths, 1):
        path.mkdir()
        for rank, writer in enumerate(writers):
            writer.write(path, step, {"data": {}, "rank": rank})
            writer.check_other_ranks(step)
        if step == 2:  # rank 1 may have been killed before it could save
            assert AccelerateManifest.read(paths[0]).world_size == 2
    assert [AccelerateManifest.read(path).world_size for path in paths] == [saving_ranks] * 4
    assert folders.read_position(ranks[1], path, None, None).saved["rank"] == saving_ranks - 1


def test_an_error_names_the_fix():
    script = Script()
    script.accelerator.save_state("checkpoint_0")
    with pytest.raises(ValueError, match="as resume_step"):
        script.train("checkpoint_0")
    with pytest.raises(ValueError, match="there is no folder step_9"):
        script.train("step_9")
    with pytest.raises(TypeError, match=r"accelerator\.prepare returns"):
        ElasticLoop(script.accelerator, DataLoader([1]))


def test_a_set_up_that_a_snapshot_cannot_capture_has_a_reason():
    script = Script(is_automatic=True)
    accelerator = script.accelerator
    ElasticLoop(accelerator, script.loader).close()

    def reason(snapshot_dir="_elasticd"):
        prepared = accelerate_private.prepared_objects(accelerator)
        directory = Path(snapshot_dir)
        return state.reason_against_snapshots(accelerator, prepared, script.loader, directory)

    assert reason() is None
    assert "name its parent" in reason("checkpoints/_elasticd")
    accelerator.register_save_state_pre_hook(print)
    assert "a hook of save_state" in reason()
    del accelerator._custom_objects
    assert "no Accelerator._custom_objects" in reason()
