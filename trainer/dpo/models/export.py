"""Exports the trained weights as one safetensors file, with bounded memory.

safetensors writes a file from all its tensors at once. Rank 0 therefore first writes each gathered
tensor to a staging directory, and then passes memory maps of those files to safetensors. No rank
holds more than one full tensor, but the disk briefly holds the weights twice.

Every file is written inside the staging directory, because safetensors uses a temporary file with
a random name beside its output. The next export can then remove all that a killed one has left.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from elasticd.trainer import phase
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.errors import RunError, explain_write_errors
from elasticd.trainer.dpo.models.policy import PolicyModel

_NamedTensors = Iterator[tuple[str, torch.Tensor]]


def export_model(policy: PolicyModel, target: Path, ranks: StartupCollectives) -> None:
    """Collective. Writes the weights to `target`, and the model's other files beside it."""
    tensors = _gather_tensors(policy)

    def join_remaining_gathers() -> None:
        for _ in tensors:
            pass

    @phase("exporting", None)
    def export() -> None:
        if ranks.rank != 0:
            join_remaining_gathers()
            return
        try:
            with explain_write_errors(target):
                _write_files(policy, tensors, target)
        except RunError:
            # The other ranks are waiting in a gather. This is not a `finally`, because no
            # collective may start after an interrupt for a restart.
            join_remaining_gathers()
            raise

    ranks.run_on_all(export)


def _gather_tensors(policy: PolicyModel) -> _NamedTensors:
    for names, tensor in policy.unique_tensors():
        tensor = tensor.detach()
        yield names[0], tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _write_files(policy: PolicyModel, tensors: _NamedTensors, target: Path) -> None:
    """Moves the files into place only when all are complete, and the weights last."""
    staging_dir = target.parent / ".staging"
    shutil.rmtree(staging_dir, ignore_errors=True)  # left over if an earlier export was killed
    try:
        support_dir = staging_dir / "support"
        support_dir.mkdir(parents=True)
        policy.export_support_files(support_dir)
        weights = _stage_weights(tensors, staging_dir)
        for path in [path for path in support_dir.rglob("*") if path.is_file()]:
            _move_into_place(path, target.parent / path.relative_to(support_dir))
        _move_into_place(weights, target)
    finally:
        shutil.rmtree(staging_dir, ignore_errors=True)


def _stage_weights(tensors: _NamedTensors, staging_dir: Path) -> Path:
    """Returns the path of one file with all the tensors."""
    mapped: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        path = staging_dir / f"{len(mapped)}.safetensors"
        _save({name: tensor.contiguous()}, path)
        mapped |= load_file(path)
    merged = staging_dir / "merged.safetensors"
    _save(mapped, merged)
    # safetensors creates a private file. The new directory shows what the umask allows.
    merged.chmod(staging_dir.stat().st_mode & 0o666)
    return merged


def _move_into_place(staged: Path, target: Path) -> None:
    with staged.open("r+b") as file:
        os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    staged.replace(target)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # safetensors reports I/O errors with its own type
        raise OSError(str(error)) from None
