"""Exports the trained weights as one safetensors file, with bounded memory.

safetensors writes a file from all its tensors at once. Rank 0 therefore first writes each gathered
tensor to a staging directory, and then passes memory maps of those files to safetensors. No rank
holds more than one full tensor, but the disk briefly holds the weights twice.

Every file is written inside the staging directory, because safetensors uses a temporary file with
a random name beside its output. The next export can then remove all that a killed one has left.
"""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from elasticd.agent.files import replace_durably
from elasticd.trainer import phase
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.errors import explain_write_errors
from elasticd.trainer.dpo.models.policy import PolicyModel


@phase("exporting", None)
def export_model(policy: PolicyModel, target: Path, ranks: StartupCollectives) -> None:
    """Collective. Writes the weights to `target`, and the model's other files beside it.

    While rank 0 writes, the other ranks wait for it in `ranks`, and not in the next gather. NCCL
    would end the job if a gather had to wait for 10 minutes.
    """
    staging = _StagingDirectory(target)

    def write_on_rank0(write: Callable[..., None], *args: object) -> None:
        ranks.run_on_rank0(explain_write_errors(target)(functools.partial(write, *args)))

    try:
        write_on_rank0(staging.create, policy)
        for names, tensor in policy.unique_tensors():
            write_on_rank0(staging.add_tensor, names[0], _gather(tensor.detach()))
        write_on_rank0(staging.commit)
    finally:
        if ranks.rank == 0:
            staging.remove()


def _gather(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class _StagingDirectory:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._path = target.parent / ".staging"
        self._support_dir = self._path / "support"
        self._mapped: dict[str, torch.Tensor] = {}

    def create(self, policy: PolicyModel) -> None:
        self.remove()  # left over if an earlier export was killed
        self._support_dir.mkdir(parents=True)
        policy.export_support_files(self._support_dir)

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        path = self._path / f"{len(self._mapped)}.safetensors"
        _save({name: tensor.cpu().contiguous()}, path)
        self._mapped |= load_file(path)

    def commit(self) -> None:
        """Moves the files into place only when all are complete, and the weights last."""
        merged = self._path / "merged.safetensors"
        _save(self._mapped, merged)
        # safetensors creates a private file. The new directory shows what the umask allows.
        merged.chmod(self._path.stat().st_mode & 0o666)
        for path in [path for path in self._support_dir.rglob("*") if path.is_file()]:
            _move_into_place(path, self._target.parent / path.relative_to(self._support_dir))
        _move_into_place(merged, self._target)

    def remove(self) -> None:
        self._mapped.clear()  # NFS cannot delete a file that is still mapped
        shutil.rmtree(self._path, ignore_errors=True)


def _move_into_place(staged: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    replace_durably(staged, target)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # safetensors reports I/O errors with its own type
        raise OSError(str(error)) from None
