"""Gives a restored DDP model the gradient buckets that it had before the restart.

DDP regroups its buckets once, by the order in which the first backward pass produced the gradients.
With three or more ranks, a gradient's place in its bucket decides the order in which the all-reduce
adds the ranks' values. The first step after a restore would therefore be rounded differently.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elasticd.trainer import torch_private


class DdpBuckets:
    """Records the order of the gradients in the first step. It does nothing for other models.

    Create it before the first step, and put it in the state as `Interchangeable`. After a restore,
    all ranks must call `rebuild`.
    """

    def __init__(self, model: nn.Module) -> None:
        # `torch.compile` may wrap the DDP module.
        wrappers = (m for m in (model, *model.children()) if isinstance(m, DistributedDataParallel))
        self._model = next(filter(_has_order_dependent_sums, wrappers), None)
        self._parameters = _reduced_parameters(self._model) if self._model else []
        self._order: list[int] = []  # indices into `_parameters`
        self._recording: dict[int, None] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._record, index))
            for index, parameter in enumerate(self._parameters)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"order": self._order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._order = state["order"]

    def rebuild(self) -> None:
        """Makes DDP regroup its buckets before the next step. It all-reduces zero gradients."""
        if self._model is None:
            return
        is_possible = len(self._order) == len(self._parameters)
        if is_possible:
            self.close()
            # The script's own hooks, which may step an optimizer, must not see the zeros.
            is_possible = not any(map(torch_private.has_gradient_hooks, self._parameters))
        # The ranks must agree, because `wandb.watch`, for example, adds hooks only on rank 0.
        vote = torch.tensor([int(is_possible)], device=self._parameters[0].device)
        dist.all_reduce(vote, dist.ReduceOp.MIN, self._model.process_group)
        if vote.item():
            torch_private.expect_backward_pass(self._model)
            for index in self._order:
                parameter = self._parameters[index]
                parameter.backward(torch.zeros_like(parameter))
            self._model.zero_grad()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _record(self, index: int, _: torch.Tensor) -> None:
        if not self._order:
            self._recording[index] = None
            if len(self._recording) == len(self._parameters):
                self._order = list(self._recording)
                self.close()


def _has_order_dependent_sums(model: DistributedDataParallel) -> bool:
    """Returns False if DDP keeps its first buckets, or if it needs a real pass to regroup them."""
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    is_sparse = any(embedding.sparse for embedding in embeddings)  # DDP would refuse dense zeros
    is_special = model.static_graph or is_sparse or torch_private.communication_hooks(model)
    has_three_ranks = dist.get_world_size(model.process_group) > 2
    return has_three_ranks and not model.find_unused_parameters and not is_special


def _reduced_parameters(model: DistributedDataParallel) -> list[nn.Parameter]:
    return [
        parameter
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    ]
