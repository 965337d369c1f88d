"""The built-in GPT: pre-norm blocks and grouped-query attention, over one or more token streams."""

import math
from dataclasses import dataclass

import torch
import xxhash
from torch import nn
from torch.nn import functional

from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.data.packing import PackedBatch
from elasticd.trainer.dpo.models.logprobs import log_probabilities


@dataclass(frozen=True)
class GPTConfig:
    """The field names follow the flags. They are stored in checkpoints, so they must not change."""

    vocabularies: tuple[int, ...]
    n_layer: int
    n_head: int
    n_kv_head: int
    d_head: int
    rope_theta: float
    use_qk_norm: bool
    activation_f: str
    embed_scale_factor: float
    global_every_n_layers: int
    window_size: int
    learned_positions: int  # 0 with rotary position embeddings
    stream_weights: tuple[float, ...]

    @classmethod
    def from_config(cls, config: DPOConfig, vocabularies: tuple[int, ...]) -> "GPTConfig":
        return cls(
            vocabularies=vocabularies,
            n_layer=config.n_layer,
            n_head=config.n_head,
            n_kv_head=config.kv_heads,
            d_head=config.d_head,
            rope_theta=config.rope_theta,
            use_qk_norm=config.use_qk_norm,
            activation_f=config.activation_f,
            embed_scale_factor=config.embed_scale_factor,
            global_every_n_layers=config.global_every_n_layers,
            window_size=config.window_size,
            learned_positions=0 if config.use_rotary_pos_emb else config.block_size,
            stream_weights=config.stream_weights,
        )

    @property
    def width(self) -> int:
        return self.n_head * self.d_head


class Attention(nn.Module):
    def __init__(self, shape: GPTConfig, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.heads = [shape.n_head, shape.n_kv_head, shape.n_kv_head]
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.d_head, bias=False)
        norm = nn.RMSNorm if shape.use_qk_norm else nn.Identity  # Identity ignores its arguments
        self.query_norm = norm(shape.d_head, eps=1e-6)
        self.key_norm = norm(shape.d_head, eps=1e-6)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(
        self, x: torch.Tensor, angles: torch.Tensor | None, batch: PackedBatch
    ) -> torch.Tensor:
        heads = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        query, key, value = heads.split(self.heads, dim=1)
        query = _apply_rotary(self.query_norm(query), angles)
        key = _apply_rotary(self.key_norm(key), angles)
        attended = batch.attend(query, key, value, self.window)
        result: torch.Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return result


class TransformerBlock(nn.Module):
    def __init__(self, shape: GPTConfig, number: int) -> None:
        """`number` counts from 1."""
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-6)
        is_local = number % shape.global_every_n_layers != 0
        self.attention = Attention(shape, shape.window_size if is_local else None)
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.up = nn.Linear(shape.width, 4 * shape.width, bias=False)
        self.activation = getattr(functional, shape.activation_f)
        self.down = nn.Linear(4 * shape.width, shape.width, bias=False)

    def forward(
        self, x: torch.Tensor, angles: torch.Tensor | None, batch: PackedBatch
    ) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), angles, batch)
        result: torch.Tensor = x + self.down(self.activation(self.up(self.mlp_norm(x))))
        return result


class GPT(nn.Module):
    """The names of the submodules are checkpoint keys, and also seed the initial weights."""

    def __init__(self, shape: GPTConfig) -> None:
        super().__init__()
        self.shape = shape
        sizes = shape.vocabularies
        self.embeddings = nn.ModuleList(nn.Embedding(size, shape.width) for size in sizes)
        if shape.learned_positions:
            self.positions = nn.Embedding(shape.learned_positions, shape.width)
        self.blocks = nn.ModuleList(TransformerBlock(shape, n + 1) for n in range(shape.n_layer))
        self.norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.heads = nn.ModuleList(nn.Linear(shape.width, size, bias=False) for size in sizes)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Returns each target's log-probability: a weighted mean over its streams."""
        shape = self.shape
        streams = zip(self.embeddings, batch.tokens.T, strict=True)
        x = torch.stack([table(tokens) for table, tokens in streams]).sum(0, keepdim=True)
        x = x * shape.embed_scale_factor
        angles = None
        if shape.learned_positions:
            x = x + self.positions(batch.positions)
        else:
            half = shape.d_head // 2
            frequencies = shape.rope_theta ** -(torch.arange(half, device=x.device) / half)
            angles = torch.outer(batch.positions, frequencies)
        for block in self.blocks:
            x = block(x, angles, batch)
        hidden = self.norm(x[0, batch.source_indices])
        heads = zip(shape.stream_weights, self.heads, batch.targets.T, strict=True)
        weighted = [
            weight * log_probabilities(hidden, head, targets) for weight, head, targets in heads
        ]
        return torch.stack(weighted).sum(0)

    def initial_value(self, name: str, size: torch.Size, seed: int) -> torch.Tensor:
        """Seeds a generator for each parameter, so that the value does not depend on sharding."""
        if name.endswith("norm.weight"):
            return torch.ones(size)
        generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(name.encode(), seed))
        feeds_residual = name.endswith(("out.weight", "down.weight"))
        deviation = 0.02 / math.sqrt(2 * self.shape.n_layer) if feeds_residual else 0.02
        return torch.randn(size, generator=generator) * deviation


def _apply_rotary(x: torch.Tensor, angles: torch.Tensor | None) -> torch.Tensor:
    if angles is None:
        return x
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)
