"""Loads a run's initial weights. Each rank reads only its own rows of each tensor."""

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.tensor import DTensor

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.errors import InputError, explain_read_errors
from elasticd.trainer.dpo.models import weight_files
from elasticd.trainer.dpo.models.policy import PolicyModel

_RESAVE_HINT = (
    "load it with transformers, and save it with save_pretrained(save_original_format=False)"
)
_WRAPPER_PREFIXES = ("_orig_mod.", "module.")  # added by torch.compile and by DDP

# Returns the rows of a tensor that a slice selects, or all of it for `...`.
_RowReader = Callable[[Any], torch.Tensor]


@dataclass(frozen=True)
class _WeightInFile:
    path: Path
    shape: list[int]
    read: _RowReader


def initial_weight_files(config: DPOConfig, policy: PolicyModel) -> list[Path]:
    """Returns an empty list if the initial weights are random."""
    if config.preload_checkpoint:
        if paths := weight_files.preload_files(config.preload_checkpoint):
            return paths
        raise InputError(
            f"{config.preload_checkpoint} has no .safetensors files: if it is an elasticd "
            "checkpoint, export it with `elasticctl checkpoints --export`"
        )
    if policy.weights_dir is None:
        return []
    if paths := weight_files.model_files(policy.weights_dir):
        return paths
    raise InputError(
        f"{policy.weights_dir} has neither model.safetensors nor its index: {_RESAVE_HINT}, or "
        "name the weights with --preload_checkpoint"
    )


def initial_weights_exist(config: DPOConfig, policy: PolicyModel) -> bool:
    try:
        return all(path.exists() for path in initial_weight_files(config, policy))
    except InputError:
        return False


def initial_weights_digest(config: DPOConfig, policy: PolicyModel) -> str:
    """Returns a hash of the files' content, and of the seed if any weight may come from it."""
    contents = [
        files.content_digest(path, config.effective_cache_dir)
        for path in initial_weight_files(config, policy)
    ]
    is_seeded = not (contents and config.preload_strict)
    return files.hash_values(contents, config.full_seed if is_seeded else False)


@torch.no_grad()
def load_initial_weights(config: DPOConfig, policy: PolicyModel) -> list[str]:
    """Fills this rank's shards. Returns the mismatches that `--preload_strict=False` allowed."""
    paths = [
        files.copy_to_local_cache(path, config.local_cache_dir)
        for path in initial_weight_files(config, policy)
    ]
    unused = _open_weight_files(paths)
    base_model_prefix = f"{getattr(policy.model, 'base_model_prefix', '')}."
    mismatches = []
    for names, tensor in policy.unique_tensors():
        stored = _pop_weight(unused, names, base_model_prefix)
        if stored and stored.shape == list(tensor.shape):
            _copy_local_rows(tensor, stored.read)
            continue
        if not isinstance(tensor, nn.Parameter):
            continue  # a buffer keeps the value that the model gave it
        value = policy.initial_value(names[0], tensor.shape, config.full_seed)
        if paths:
            mismatch = f"{names[0]} is missing"
            if stored:
                mismatch = f"{names[0]} has the shape {stored.shape}, not {list(tensor.shape)}"
            if value is None or config.preload_strict:
                fix = _mismatch_fix(config, can_initialize=value is not None)
                raise InputError(f"in {paths[0]}, {mismatch}: {fix}")
            mismatches.append(mismatch)
        assert value is not None  # a model without files initializes all its parameters
        _copy_local_rows(tensor, value.__getitem__)
    # Only preloaded files are checked for extra weights. Published models often have some.
    if unused and config.preload_checkpoint:
        mismatches += [f"{name} is not in the model" for name in unused]
        if config.preload_strict:
            raise InputError(
                f"in {paths[0]}, {mismatches[0]}: set --preload_strict=False to skip it"
            )
    return mismatches


def _pop_weight(
    stored: dict[str, _WeightInFile], names: list[str], base_model_prefix: str
) -> _WeightInFile | None:
    """Removes all entries for a tensor that may be tied, and returns the first."""
    keys = [key for name in names for key in (name, name.removeprefix(base_model_prefix))]
    found = [stored.pop(key) for key in keys if key in stored]
    return found[0] if found else None


def _mismatch_fix(config: DPOConfig, can_initialize: bool) -> str:
    if can_initialize:
        return "check the model's flags, or set --preload_strict=False"
    if config.preload_checkpoint:
        return "give --preload_checkpoint a file with all the weights of this model"
    return _RESAVE_HINT


def _copy_local_rows(tensor: torch.Tensor, read: _RowReader) -> None:
    if not isinstance(tensor, DTensor):
        tensor.copy_(read(...))
        return
    mesh, local = tensor.device_mesh, tensor.to_local()
    rows_per_rank = math.ceil(len(tensor) / mesh.size(-1))
    start = rows_per_rank * mesh.get_local_rank(mesh.ndim - 1)
    if len(local):
        local.copy_(read(slice(start, start + len(local))))


def _open_weight_files(paths: list[Path]) -> dict[str, _WeightInFile]:
    stored: dict[str, _WeightInFile] = {}
    for path in paths:
        open_file = _open_safetensors if path.suffix == ".safetensors" else _open_torch_file
        with explain_read_errors(path), _explain_load_errors(path):
            weights = open_file(path)
        for name, weight in weights.items():
            key = _strip_wrapper_prefixes(name)
            if key in stored:
                raise InputError(
                    f"{key} is both in {stored[key].path} and in {path}: save the model again, "
                    "into an empty directory"
                )
            stored[key] = weight
    return stored


def _open_torch_file(path: Path) -> dict[str, _WeightInFile]:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    state_dict = saved.get("model", saved.get("state_dict", saved))
    return {
        name: _WeightInFile(path, list(tensor.shape), tensor.__getitem__)
        for name, tensor in state_dict.items()
        if isinstance(tensor, torch.Tensor)
    }


def _open_safetensors(path: Path) -> dict[str, _WeightInFile]:
    def read(name: str, rows: Any) -> Any:
        # The file is mapped again for each tensor, so that resident pages do not accumulate.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name) if rows is ... else file.get_slice(name)[rows]

    with safe_open(path, "pt") as file:
        return {
            name: _WeightInFile(
                path, file.get_slice(name).get_shape(), functools.partial(read, name)
            )
            for name in file.keys()  # noqa: SIM118
        }


def _strip_wrapper_prefixes(name: str) -> str:
    while name.startswith(_WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name


@contextlib.contextmanager
def _explain_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, pickle.PickleError, EOFError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{path} has no weights that can be read safely ({cause}): give a .safetensors file, "
            "or a torch.save of a state dict"
        ) from None
