"""Decides which files of a folder hold a model's weights. Other files beside them are not read."""

import json
import re
from pathlib import Path

from elasticd.trainer.dpo.errors import InputError, explain_read_errors

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_SHARD_NUMBER = re.compile(r"\d+-of-")


def model_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would load, or none if the folder has no such files."""
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    index = folder / _INDEX_FILE
    if not index.exists():
        return []
    try:
        with explain_read_errors(index):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        return sorted(folder / name for name in names)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} has no valid weight_map: copy it again") from None


def model_files_exist(folder: Path) -> bool:
    paths = model_files(folder)
    return bool(paths) and all(path.exists() for path in paths)


def preload_files(path: Path) -> list[Path]:
    """A folder may also hold one file of any name, or one set of numbered shards."""
    if not path.is_dir():
        return [path]
    paths = model_files(path) or sorted(path.glob("*.safetensors"))
    names = sorted({_SHARD_NUMBER.sub("", one.name) for one in paths})
    if len(names) > 1 and not model_files(path):
        raise InputError(
            f"{path} has several sets of weights, such as {paths[0].name} and {paths[-1].name}: "
            f"give --preload_checkpoint the file, or add a {_INDEX_FILE}"
        )
    return paths
