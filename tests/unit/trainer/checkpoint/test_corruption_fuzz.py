"""Restores after an arbitrary change to one file of the newest checkpoint."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elasticd.trainer import Checkpointer
from tests.strategies import JSON_VALUES

JUNK = st.binary(max_size=4) | JSON_VALUES.map(lambda value: json.dumps(value).encode())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A directory with checkpoints of the steps 1 and 2. Every weight equals the step."""
    directory, model = tmp_path_factory.mktemp("saved"), torch.nn.Linear(3, 3)
    for step in (1, 2):
        with Checkpointer(directory, {"model": model}) as checkpointer:
            checkpointer.restore()
            torch.nn.init.constant_(model.weight, step)
            checkpointer.step_done(step)
    return directory


def restore(directory):
    model = torch.nn.Linear(3, 3)
    with Checkpointer(directory, {"model": model}) as checkpointer:
        return checkpointer.restore(), model.weight.unique().tolist()


def test_the_intact_checkpoint_is_restored(saved, tmp_path):
    assert restore(shutil.copytree(saved, tmp_path / "run")) == (2, [2])


@given(data=st.data(), junk=JUNK)
def test_a_corrupt_file_gives_the_right_state_or_the_previous_checkpoint(
    saved, tmp_path_factory, data, junk
):
    directory = shutil.copytree(saved, tmp_path_factory.mktemp("corrupt") / "run")
    name = data.draw(st.sampled_from(sorted(p.name for p in saved.glob("step-00000002/*"))))
    path = directory / "step-00000002" / name
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.sampled_from([start, start + len(junk), len(content)]))
    changed = content[:start] + junk + content[end:]
    path.write_bytes(changed)
    restored = restore(directory)
    assert restored == (2, [2]) or (restored == (1, [1]) and changed != content)
    # A corrupt checkpoint may be renamed, but it is never deleted.
    assert [kept.read_bytes() for kept in directory.glob(f"*00000002*/{name}")] == [changed]
