"""Log-probabilities of given tokens, without ever holding the logits of all positions."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

_LOGITS_PER_CHUNK = 1 << 23


def log_probabilities(hidden: torch.Tensor, head: nn.Module, targets: torch.Tensor) -> torch.Tensor:
    arguments = (hidden, head.weight, head.bias, targets[:, None])
    result: torch.Tensor = _ChunkedLogProbs.apply(*arguments)  # type: ignore[no-untyped-call]
    return result


class _ChunkedLogProbs(torch.autograd.Function):
    """The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
    ) -> torch.Tensor:
        context.save_for_backward(hidden, weight, bias, targets)
        results = []
        for rows in _chunk_slices(hidden, weight):
            logits = functional.linear(hidden[rows], weight, bias)
            results.append(logits.log_softmax(-1, torch.float32).gather(-1, targets[rows])[:, 0])
        return torch.cat(results)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets = context.saved_tensors
        by_hidden, by_weight = (
            torch.empty_like(hidden),
            torch.zeros_like(weight, dtype=torch.float32),
        )
        by_bias = torch.zeros(len(weight), device=weight.device)
        for rows in _chunk_slices(hidden, weight):
            scale = upstream[rows, None]
            slopes = functional.linear(hidden[rows], weight, bias).softmax(-1, torch.float32)
            slopes = slopes.mul_(-scale).scatter_add_(-1, targets[rows], scale).to(weight.dtype)
            by_hidden[rows] = slopes @ weight
            if weight.dtype == by_weight.dtype:
                by_weight.addmm_(slopes.T, hidden[rows])
            else:
                by_weight += slopes.T @ hidden[rows]
            if bias is not None:
                by_bias += slopes.sum(0)
        return by_hidden, by_weight.to(weight.dtype), None if bias is None else by_bias, None


def _chunk_slices(hidden: torch.Tensor, weight: torch.Tensor) -> list[slice]:
    # A GPU needs more rows at once to be kept busy.
    rows = max(64, _LOGITS_PER_CHUNK * (16 if hidden.is_cuda else 1) // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]
