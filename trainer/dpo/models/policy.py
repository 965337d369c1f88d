"""What the trainer needs of a model, and the built-in GPT in that form."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elasticd.trainer.dpo.data.packing import PackedBatch
from elasticd.trainer.dpo.models.gpt import GPT, GPTConfig


class PolicyModel(nn.Module):
    """It is built with its parameters on the meta device."""

    model: nn.Module  # whose names the checkpoints and the export have
    blocks: Sequence[nn.Module]
    description: dict[str, Any]  # what a resume must not change
    streams = 1
    weights_dir: Path | None = None  # of its own first weights
    max_context: int | None = None  # in tokens
    scores_depend_on_batch = False  # if so, it takes one pair at a time

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Returns each target's log-probability."""
        result: torch.Tensor = self.model(batch)
        return result

    def initial_value(self, name: str, size: torch.Size, seed: int) -> torch.Tensor | None:
        """For a parameter that no file has."""
        return None

    def supports_packing(self, device: torch.device, tolerance: float) -> bool:
        """Does it give the same results on packed pairs? Collective, and needs real weights."""
        return True

    def set_packing(self, allowed: bool) -> None:
        pass

    def pin_revision(self, out_dir: Path) -> None:
        """Makes later starts of the run use the same revision of the model."""

    def export_support_files(self, folder: Path) -> None:
        """Writes what it takes to use the weights."""


class GPTPolicy(PolicyModel):
    def __init__(self, shape: GPTConfig) -> None:
        super().__init__()
        with torch.device("meta"):
            self.model = gpt = GPT(shape)
        self.blocks, self.description = list(gpt.blocks), asdict(shape)
        self.streams = len(shape.vocabularies)
        self._initial_value = gpt.initial_value

    def initial_value(self, name: str, size: torch.Size, seed: int) -> torch.Tensor:
        return self._initial_value(name, size, seed)
