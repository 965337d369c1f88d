"""The built-in GPT: pre-norm blocks and grouped-query attention, over one or more token streams."""

import math
from dataclasses import dataclass, fields

import torch
import xxhash
from torch import nn
from torch.nn import functional

from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.data.packing import PackedBatch
from elasticd.trainer.dpo.models.logprobs import log_probabilities


@dataclass(frozen=True)
class GPTConfig:
    """Each is named after its flag, where it has one."""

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
    learned_positions: int  # 0 for rotary ones
    stream_weights: tuple[float, ...]

    @classmethod
    def from_config(cls, config: DPOConfig, vocabularies: tuple[int, ...]) -> "GPTConfig":
        learned = 0 if config.use_rotary_pos_emb else config.block_size
        own = {
            "vocabularies": vocabularies,
            "n_kv_head": config.kv_heads,
            "learned_positions": learned,
        }
        return cls(**{f.name: getattr(config, f.name, None) for f in fields(cls)} | own)  # type: ignore[arg-type]

    @property
    def width(self) -> int:
        return self.n_head * self.d_head


class Attention(nn.Module):
    def __init__(self, shape: GPTConfig, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.heads = [shape.n_head, shape.n_kv_head, shape.n_kv_head]
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.d_head, bias=False)
        self.query_norm, self.key_norm = (
            nn.RMSNorm(shape.d_head, eps=1e-6) if shape.use_qk_norm else nn.Identity() for _ in "qk"
        )
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(
        self, x: torch.Tensor, angles: torch.Tensor | None, batch: PackedBatch
    ) -> torch.Tensor:
        heads = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        query, key, value = heads.split(self.heads, dim=1)
        query, key = (
            _apply_rotary(self.query_norm(query), angles),
            _apply_rotary(self.key_norm(key), angles),
        )
        mixed = batch.attend(query, key, value, self.window)
        result: torch.Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class TransformerBlock(nn.Module):
    def __init__(self, shape: GPTConfig, number: int) -> None:
        """Blocks count from 1."""
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-6)
        is_local = number % shape.global_every_n_layers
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
    def __init__(self, shape: GPTConfig) -> None:
        super().__init__()
        self.shape, sizes = shape, shape.vocabularies
        self.embeddings = nn.ModuleList(nn.Embedding(size, shape.width) for size in sizes)
        if shape.learned_positions:
            self.positions = nn.Embedding(shape.learned_positions, shape.width)
        self.blocks = nn.ModuleList(TransformerBlock(shape, n + 1) for n in range(shape.n_layer))
        self.norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.heads = nn.ModuleList(nn.Linear(shape.width, size, bias=False) for size in sizes)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Returns each target's log-probability: a weighted mean over its streams."""
        shape, angles = self.shape, None
        streams = zip(self.embeddings, batch.tokens.T, strict=True)
        x = torch.stack([table(tokens) for table, tokens in streams]).sum(0, keepdim=True)
        x = x * shape.embed_scale_factor
        if shape.learned_positions:
            x = x + self.positions(batch.positions)
        else:
            half = shape.d_head // 2
            rates = shape.rope_theta ** -(torch.arange(half, device=x.device) / half)
            angles = torch.outer(batch.positions, rates)
        for block in self.blocks:
            x = block(x, angles, batch)
        hidden = self.norm(x[0, batch.source_indices])
        heads = zip(shape.stream_weights, self.heads, batch.targets.T, strict=True)
        return torch.stack([w * log_probabilities(hidden, head, t) for w, head, t in heads]).sum(0)

    def initial_value(self, name: str, size: torch.Size, seed: int) -> torch.Tensor:
        """A parameter's start. It has a generator of its own, so sharding cannot change it."""
        if name.endswith("norm.weight"):
            return torch.ones(size)
        generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(name.encode(), seed))
        into_residual = name.endswith(("out.weight", "down.weight"))
        deviation = 0.02 / math.sqrt(2 * self.shape.n_layer) if into_residual else 0.02
        return torch.randn(size, generator=generator) * deviation


def _apply_rotary(x: torch.Tensor, angles: torch.Tensor | None) -> torch.Tensor:
    if angles is None:
        return x
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)
