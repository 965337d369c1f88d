"""Choosing a model's weight files in a directory."""

import json

import pytest

from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.models import weight_files


def test_only_the_models_own_weight_files_count(tmp_path):
    def names():
        return [path.name for path in weight_files.preload_files(tmp_path)]

    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in shards:
        (tmp_path / name).touch()
    assert names() == shards
    (tmp_path / "model_ema.safetensors").touch()
    with pytest.raises(InputError, match="several sets of weights"):
        names()
    index = {"weight_map": dict(zip("ab", shards, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert names() == shards
    (tmp_path / "model.safetensors").touch()
    assert names() == ["model.safetensors"]
