"""Exporting the weights as one safetensors file."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.errors import RunError
from elasticd.trainer.dpo.models import export
from elasticd.trainer.dpo.models.policy import PolicyModel


@pytest.fixture
def policy():
    policy = PolicyModel()
    policy.model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    policy.model[2].weight = policy.model[0].weight
    return policy


def test_the_export_has_each_tensor_once_and_leaves_no_other_file(policy, tmp_path):
    (tmp_path / ".staging").mkdir()
    (tmp_path / ".staging/0.safetensors").write_text("left by a killed export")
    export.export_model(policy, tmp_path / "model.safetensors", StartupCollectives())
    expected = policy.model.state_dict()
    del expected["2.weight"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_failed_export_is_one_message_and_keeps_the_earlier_file(policy, tmp_path, monkeypatch):
    (target := tmp_path / "model.safetensors").write_text("earlier")
    save_file = export.save_file

    def fail_on_the_merged_file(tensors, path, metadata):
        save_file(tensors, path if len(tensors) == 1 else tmp_path / "missing/file", metadata)

    monkeypatch.setattr(export, "save_file", fail_on_the_merged_file)
    with pytest.raises(RunError, match=r"cannot write .*model\.safetensors .*No such file"):
        export.export_model(policy, target, StartupCollectives())
    assert (os.listdir(tmp_path), target.read_text()) == ([target.name], "earlier")
