"""Loads the first weights and exports the last. No rank holds more than one whole tensor."""

import contextlib
import json
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.tensor import DTensor

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.distributed import DistributedContext
from elasticd.trainer.dpo.errors import InputError, RunError, explain_read_errors
from elasticd.trainer.dpo.models import weight_files
from elasticd.trainer.dpo.models.policy import PolicyModel

_RESAVE_HINT = (
    "load it with transformers, and save it with save_pretrained(save_original_format=False)"
)
_WRAPPER_PREFIXES = ("_orig_mod.", "module.")
_SAFETENSORS_DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float64: "F64",
}
_SAFETENSORS_DTYPES |= {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def initial_weight_files(config: DPOConfig, policy: PolicyModel) -> list[Path]:
    """Returns no files if the first weights come from the seed."""
    if config.preload_checkpoint:
        if paths := weight_files.preload_files(config.preload_checkpoint):
            return paths
        raise InputError(
            f"{config.preload_checkpoint} has no .safetensors files: if it is a checkpoint of "
            "elasticd's, export it with `elasticctl checkpoints --export`"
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
    """Of the first weights' content."""
    contents = [
        files.content_digest(path, config.effective_cache_dir)
        for path in initial_weight_files(config, policy)
    ]
    is_seeded = not (contents and config.preload_strict)
    return files.hash_values(contents, is_seeded and config.full_seed)


@torch.no_grad()
def load_initial_weights(config: DPOConfig, policy: PolicyModel) -> list[str]:
    """Returns what did not fit, where that is allowed."""
    paths = [
        files.copy_to_local_cache(path, config.local_cache_dir)
        for path in initial_weight_files(config, policy)
    ]
    stored = _open_weight_files(paths)
    prefix, misfits = f"{getattr(policy.model, 'base_model_prefix', '')}.", []
    for names, tensor in _unique_tensors(policy.model):
        keys = [key for name in names for key in (name, name.removeprefix(prefix)) if key in stored]
        (shape, read), *_ = [stored.pop(key) for key in dict.fromkeys(keys)] or [(None, None)]
        if read is None or shape != list(tensor.shape):
            if not isinstance(tensor, nn.Parameter):
                continue  # a buffer has the value that the model gave it
            misfit = f"{names[0]} has the shape {shape}, not {list(tensor.shape)}"
            misfits += [misfit if shape else f"{names[0]} is missing"] * bool(paths)
            value = policy.initial_value(names[0], tensor.shape, config.full_seed)
            if value is None or (paths and config.preload_strict):
                mend = "check the model's flags, or set --preload_strict=False"
                if value is None:
                    mend = (
                        "this model needs all its weights"
                        if config.preload_checkpoint
                        else _RESAVE_HINT
                    )
                raise InputError(f"in {paths[0]}, {misfits[-1]}: {mend}")
            read = value.__getitem__
        if isinstance(tensor, DTensor):
            local, ranks = tensor.to_local(), tensor.device_mesh.size(-1)
            start = -(-len(tensor) // ranks) * tensor.device_mesh.get_local_rank(
                tensor.device_mesh.ndim - 1
            )
            if len(local):
                local.copy_(read(slice(start, start + len(local))))
        else:
            tensor.copy_(read(...))
    # Published models often have weights to spare, such as another head's.
    if stored and config.preload_checkpoint:
        misfits += [f"{name} is not in the model" for name in stored]
        if config.preload_strict:
            raise InputError(f"in {paths[0]}, {misfits[0]}: set --preload_strict=False to skip it")
    return misfits


def export_safetensors(policy: PolicyModel, target: Path, world: DistributedContext) -> None:
    """Collective. safetensors' own writer wants all tensors at once, so this writes its format."""
    tensors = {names[0]: tensor for names, tensor in _unique_tensors(policy.model)}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end, failure = 0, None
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.itemsize
        about = {"dtype": _SAFETENSORS_DTYPES[tensor.dtype], "shape": list(tensor.shape)}
        header[name] = about | {"data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    wholes = (t.detach().full_tensor() if isinstance(t, DTensor) else t for t in tensors.values())  # type: ignore[attr-defined]
    if world.rank == 0:
        try:
            with files.atomic_write(target) as file:
                policy.export_support_files(target.parent)
                file.write(struct.pack("<Q", len(text)) + text)
                for whole in wholes:
                    file.write(whole.cpu().reshape(-1).view(torch.uint8).numpy().data)
        except RunError as error:
            failure = error
    for _ in wholes:  # every rank takes part in gathering each
        pass

    def report() -> None:
        if failure:
            raise failure

    world.run_on_rank0(report)


def _unique_tensors(model: nn.Module) -> list[tuple[list[str], torch.Tensor]]:
    """Tied weights come once, with all their names."""
    found: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        found.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(found.values())


def _open_weight_files(paths: list[Path]) -> dict[str, tuple[Any, Any]]:
    stored, homes = {}, dict[str, Path]()
    for path in paths:
        for name, source in _open_weight_file(path):
            key = _strip_wrapper_prefixes(name)
            if key in stored:
                raise InputError(
                    f"{key} is both in {homes[key]} and in {path}: save the model again, into an "
                    "empty folder"
                )
            stored[key], homes[key] = source, path
    return stored


def _open_weight_file(path: Path) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Each tensor's name, its shape, and what reads some rows of it."""
    with explain_read_errors(path), _explain_load_errors(path):
        if path.suffix != ".safetensors":
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            for name, tensor in saved.get("model", saved.get("state_dict", saved)).items():
                if isinstance(tensor, torch.Tensor):
                    yield name, (list(tensor.shape), tensor.__getitem__)
            return
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def read(name: str, rows: Any) -> torch.Tensor:
        with safe_open(path, "pt") as file:  # anew each time, so that its pages do not add up
            return file.get_tensor(name) if rows is ... else file.get_slice(name)[rows]  # type: ignore[no-any-return]

    for name, shape in shapes.items():
        yield name, (shape, lambda rows, name=name: read(name, rows))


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
