"""The built-in GPT: pre-norm blocks, rotary positions and grouped-query attention."""

import math
from dataclasses import dataclass

import torch
import xxhash
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    n_layer: int
    n_head: int
    n_kv_head: int
    d_head: int
    rope_theta: float

    @property
    def width(self) -> int:
        return self.n_head * self.d_head


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = [shape.n_head, shape.n_kv_head, shape.n_kv_head]
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.d_head, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        query, key, value = heads.split(self.heads, dim=1)
        mixed = functional.scaled_dot_product_attention(
            _rotate(query, angles), _rotate(key, angles), value, is_causal=True, enable_gqa=True
        )
        result: torch.Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.attention = Attention(shape)
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.up = nn.Linear(shape.width, 4 * shape.width, bias=False)
        self.down = nn.Linear(4 * shape.width, shape.width, bias=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), angles)
        result: torch.Tensor = x + self.down(functional.silu(self.up(self.mlp_norm(x))))
        return result


class GPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.n_layer))
        self.norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        half = self.shape.d_head // 2
        rates = self.shape.rope_theta ** -(torch.arange(half, device=tokens.device) / half)
        angles = torch.outer(torch.arange(tokens.shape[1], device=tokens.device), rates)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        logits: torch.Tensor = self.head(self.norm(x))
        return logits

    def first_value(self, name: str, size: torch.Size, seed: int) -> torch.Tensor:
        """A parameter's start. It has a generator of its own, so sharding cannot change it."""
        if name.endswith("norm.weight"):
            return torch.ones(size)
        generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(name.encode(), seed))
        into_residual = name.endswith(("out.weight", "down.weight"))
        deviation = 0.02 / math.sqrt(2 * self.shape.n_layer) if into_residual else 0.02
        return torch.randn(size, generator=generator) * deviation


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)
