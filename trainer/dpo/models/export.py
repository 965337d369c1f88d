"""Exports the trained weights as one safetensors file, with bounded memory.

safetensors writes a file from all its tensors at once. Rank 0 therefore first writes each gathered
tensor to a staging directory, and then passes memory maps of those files to safetensors. No rank
holds more than one full tensor, but the disk briefly holds the weights twice.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from elasticd.agent.files import atomic_replace
from elasticd.trainer import phase
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.errors import explain_write_errors
from elasticd.trainer.dpo.models.policy import PolicyModel

_NamedTensors = Iterator[tuple[str, torch.Tensor]]


def export_model(policy: PolicyModel, target: Path, ranks: StartupCollectives) -> None:
    """Collective. Writes the weights to `target`, and the model's other files beside it."""
    tensors = _gather_tensors(policy)

    @phase("exporting", None)
    def export() -> None:
        try:
            if ranks.rank == 0:
                with explain_write_errors(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    policy.export_support_files(target.parent)
                    _write_weights(tensors, target)
        finally:
            # Every rank must join every gather, including rank 0 after a failed write.
            for _ in tensors:
                pass

    ranks.run_on_all(export)


def _gather_tensors(policy: PolicyModel) -> _NamedTensors:
    for names, tensor in policy.unique_tensors():
        tensor = tensor.detach()
        yield names[0], tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _write_weights(tensors: _NamedTensors, target: Path) -> None:
    staging_dir = target.parent / ".staging"
    shutil.rmtree(staging_dir, ignore_errors=True)  # left over if an earlier export was killed
    staging_dir.mkdir()
    try:
        mapped: dict[str, torch.Tensor] = {}
        for name, tensor in tensors:
            staged = staging_dir / f"{len(mapped)}.safetensors"
            _save({name: tensor.contiguous()}, staged)
            mapped |= load_file(staged)
        with atomic_replace(target) as temporary:
            _save(mapped, temporary)
            # safetensors creates a private file. The new directory shows what the umask allows.
            temporary.chmod(staging_dir.stat().st_mode & 0o666)
    finally:
        shutil.rmtree(staging_dir, ignore_errors=True)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # safetensors reports I/O errors with its own type
        raise OSError(str(error)) from None
