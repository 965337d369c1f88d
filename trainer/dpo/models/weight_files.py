"""Selects the files of a directory that hold a model's weights, so that no stray file is read."""

import json
import re
from pathlib import Path

from elasticd.trainer.dpo.errors import InputError, explain_read_errors

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_SHARD_NUMBER = re.compile(r"\d+-of-")


def model_files(directory: Path) -> list[Path]:
    """Returns the files that transformers would load, which may be none."""
    if (directory / _SINGLE_FILE).exists():
        return [directory / _SINGLE_FILE]
    index = directory / _INDEX_FILE
    if not index.exists():
        return []
    try:
        with explain_read_errors(index):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        return sorted(directory / name for name in names)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} has no valid weight_map: copy it again") from None


def model_files_exist(directory: Path) -> bool:
    paths = model_files(directory)
    return bool(paths) and all(path.exists() for path in paths)


def preload_files(path: Path) -> list[Path]:
    """Like `model_files`, but also accepts a file, or one set of shards without an index."""
    if not path.is_dir():
        return [path]
    if paths := model_files(path):
        return paths
    paths = sorted(path.glob("*.safetensors"))
    set_names = {_SHARD_NUMBER.sub("", shard.name) for shard in paths}
    if len(set_names) > 1:
        raise InputError(
            f"{path} has several sets of weights, such as {paths[0].name} and {paths[-1].name}: "
            f"give --preload_checkpoint the file, or add a {_INDEX_FILE}"
        )
    return paths
