"""Which folder `--profile accelerate` resumes from. The real `save_state` writes the folders."""

import os
import shlex
import shutil

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration

from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.runtime.ipc.accelerate_manifest import AccelerateManifest
from elasticd.config.flags import parse_flags
from elasticd.config.resume import build_resume_spec


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def accelerator(out):
    accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(str(out)))
    model = torch.nn.Linear(2, 2)
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.register_for_checkpointing(torch.nn.Linear(2, 2))
    yield accelerator
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def started(out, flags=""):
    settings = parse_flags(shlex.split(f"--profile accelerate {flags} a --output_dir {out}"), {})
    scanner = CheckpointScanner(build_resume_spec(settings, None), settings.script_args, None)
    assert scanner.scan("launch").refusal_reason is None
    return scanner


def newest(scanner):
    found = scanner.scan("launch").newest
    return os.path.basename(found.path), found.step


def save(accelerator, folder, at):
    accelerator.save_state(folder)
    for path in folder.iterdir():
        os.utime(path, (at, at))


def test_only_a_number_that_counts_steps_is_taken_for_one(accelerator, out):
    scanner = started(out)
    expected = [("step_40", 40), ("epoch_0", None), ("checkpoint-60", 60), ("checkpoint_2", None)]
    for at, (name, step) in enumerate(expected, 1000):
        save(accelerator, out / name, at)
        assert newest(scanner) == (name, step)
    AccelerateManifest(70, 1, 1).write(out / "checkpoint_2")
    assert newest(scanner) == ("checkpoint_2", 70)


def test_copied_folders_are_ordered_by_their_numbers(accelerator, out):
    scanner = started(out)
    save(accelerator, out / "epoch_10", at=1000)
    save(accelerator, out / "epoch_9", at=2000)
    assert newest(scanner) == ("epoch_10", None)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("name", ["random_states_0.pkl", "custom_checkpoint_0.pkl"])
def test_an_interrupted_save_is_set_aside(accelerator, out, name, damage):
    scanner = started(out)
    for step in (1, 2):
        accelerator.save_state(out / f"step_{step}")
    damage(out / "step_2" / name)
    assert newest(scanner) == ("step_1", 1)
    assert not (out / "step_2").exists()


def test_a_manifest_requires_the_files_of_every_rank(accelerator, out):
    scanner = started(out)
    for step in (1, 2):
        accelerator.save_state(out / f"step_{step}")
    AccelerateManifest(2, world_size=2, registered_objects=1).write(out / "step_2")
    assert "it has no random_states_1.pkl" in scanner.scan("launch").notices[0]


def test_a_model_or_samples_under_a_similar_name_are_left_alone(accelerator, out):
    scanner = started(out)
    save(accelerator, out / "step_1", at=1000)
    accelerator.save_model(torch.nn.Linear(2, 2), out / "epoch_0")
    (out / "epoch_1").mkdir()
    (out / "epoch_1/sample.png").touch()
    assert newest(scanner) == ("step_1", 1)
    assert sorted(path.name for path in out.glob("epoch_*")) == ["epoch_0", "epoch_1"]


@pytest.mark.parametrize("flags", ["", "--checkpoint-dir {out}/checkpoints"])
def test_automatic_naming_goes_on_after_an_interrupted_save(accelerator, out, flags):
    project = accelerator.project_configuration
    project.automatic_checkpoint_naming, project.total_limit = True, 3
    scanner = started(out, flags.format(out=out))
    accelerator.save_state()
    interrupted = accelerator.save_state()
    shutil.rmtree(interrupted)
    interrupted.mkdir()
    assert newest(scanner) == ("checkpoint_0", None)
    accelerator.load_state()  # it takes the highest number, and fails on any other name
    project.iteration = 1
    accelerator.save_state()
    assert newest(scanner) == ("checkpoint_1", None)


def test_a_script_that_finds_its_own_folder_gets_no_flag():
    settings = parse_flags(
        ["--profile", "accelerate", "--resume-add", "none", "a", "--project_dir", "b"], {}
    )
    assert build_resume_spec(settings, None).add_flags == ()
