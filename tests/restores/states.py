"""Builds and trains a random job from a seed, at the current world size."""

import contextlib
import functools
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS = 6, 4
# For each kind of parallelism, whether its weights fit another world size.
KINDS = {
    "ddp": True,
    "ddp.module": True,
    "all_reduce": True,
    "fsdp": True,
    "hsdp": True,
    "tensor": True,
    "fsdp+tensor": True,
    "strided": True,
    "pipeline": True,
    "pipeline+ddp": True,
    "pipeline+fsdp": True,
    "per_rank": False,
    "local_sgd": False,
    "fsdp_islands": False,
}
OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
}


@dataclass(frozen=True)
class JobRecipe:
    kind: str
    hidden: int
    optimizer: str
    dtype: torch.dtype
    is_tied: bool
    has_norm: bool
    grows: bool  # a buffer and the extra state change shape at every step
    is_rank_specific: bool  # their values depend on the rank
    is_wrapped: bool  # one custom object holds the model and the optimizer
    skipped_steps: int  # as a GradScaler skips the first ones
    warm_steps: int  # with a rate of 0
    saved_step: int

    @classmethod
    def draw(cls, seed):
        pick, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
        return cls(
            kind=kind,
            hidden=12 if "tensor" in kind else pick.choice([1, 5, 12]),
            optimizer=pick.choice(list(OPTIMIZERS)),
            dtype=pick.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64]),
            is_tied=pick.random() < 0.4,
            has_norm=pick.random() < 0.4,
            grows=pick.random() < 0.6,
            is_rank_specific=pick.random() < 0.2,
            is_wrapped=pick.random() < 0.2,
            skipped_steps=pick.choice([0, 0, 1, 2]),
            warm_steps=pick.choice([0, 1]),
            saved_step=pick.randint(1, 4),
        )

    @property
    def must_fit_any_size(self):
        hides_stages = self.is_wrapped and "pipeline" in self.kind
        return KINDS[self.kind] and not self.is_rank_specific and not hides_stages


class Block(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, recipe.hidden), nn.Linear(recipe.hidden, WIDTH)
        self.gate = nn.Linear(WIDTH, recipe.hidden)
        if recipe.is_tied:
            self.gate.weight = self.up.weight
        self.norm = nn.BatchNorm1d(WIDTH) if recipe.has_norm else nn.Identity()
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("cache", None)
        self.peaks = []

    def forward(self, x):
        return self.norm(x + self.down(self.up(x) * self.gate(x).tanh()))

    def grow(self, value):
        self.history = torch.cat([self.history, torch.tensor([value]).to(self.history)])
        self.cache = torch.full((len(self.history), 2), int(value))
        self.peaks.append(value)

    def get_extra_state(self):
        if len(self.peaks) % 2:
            return {"peaks": [torch.tensor(peak) for peak in self.peaks]}
        return torch.tensor(self.peaks)

    def set_extra_state(self, state):
        self.peaks = list(map(float, state["peaks"] if isinstance(state, dict) else state))


class Stack(nn.ModuleDict):
    def forward(self, x):
        for block in self.values():
            x = block(x)
        return x


class AppState:
    def __init__(self, **objects):
        self.objects = objects

    def state_dict(self):
        return {name: value.state_dict() for name, value in self.objects.items()}

    def load_state_dict(self, state):
        model = self.objects["model"]
        for key, value in state["model"].items():  # torch's own loading keeps a buffer's shape
            owner, _, attribute = key.rpartition(".")
            if attribute in ("history", "cache"):
                setattr(model.get_submodule(owner), attribute, value)
        for name, value in self.objects.items():
            value.load_state_dict(state[name])


@functools.cache
def meshes():
    """Clear the cache with the process group."""
    size = dist.get_world_size()
    outer = 2 if size % 2 == 0 else 1
    grid = init_device_mesh("cpu", (outer, size // outer), mesh_dim_names=("outer", "inner"))
    return init_device_mesh("cpu", (size,)), grid


class Job:
    def __init__(self, seed, weights_seed):
        self.seed, self.recipe = seed, JobRecipe.draw(seed)
        recipe, (_, grid) = self.recipe, meshes()
        torch.manual_seed(weights_seed)
        layers = range(LAYERS if "pipeline" in recipe.kind else 1)
        blocks = {f"layer{index}": Block(recipe) for index in layers}
        if "pipeline" in recipe.kind:
            stage, stages = dist.get_rank(), dist.get_world_size()
            if recipe.kind != "pipeline":
                stage, stages = grid.get_local_rank("outer"), grid["outer"].size()
            blocks = dict(list(blocks.items())[stage::stages])
        self.stack = Stack(blocks).to(recipe.dtype)
        self.model = self._parallelize(self.stack)
        self.optimizer = OPTIMIZERS[recipe.optimizer](self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: np.cos(step / 9) * (step >= recipe.warm_steps)
        )
        self.meta = {"best_loss": float("inf"), "steps": []}
        objects = {
            "model": self.stack if recipe.kind == "ddp.module" else self.model,
            "optimizer": self.optimizer,
        }
        self.state = {"app": AppState(**objects)} if recipe.is_wrapped else objects
        self.state |= {"scheduler": self.scheduler, "meta": self.meta}

    def _parallelize(self, stack):
        kind, (line, grid) = self.recipe.kind, meshes()
        if "tensor" in kind:
            plan = {"up": ColwiseParallel(), "gate": ColwiseParallel(), "down": RowwiseParallel()}
            for block in stack.values():
                parallelize_module(block, line if kind == "tensor" else grid["inner"], plan)
                if self.recipe.is_tied:
                    block.gate.weight = block.up.weight
        if kind == "strided":
            placement = _StridedShard(0, split_factor=2)
            full = torch.randn(2 * self.recipe.hidden, 3)
            fused = distribute_tensor(full, line, [placement], src_data_rank=None)
            stack["layer0"].fused = nn.Parameter(fused, requires_grad=False)
        if kind in ("ddp", "ddp.module", "local_sgd", "pipeline+ddp"):
            group = grid.get_group("inner") if kind == "pipeline+ddp" else None
            broadcasts = not self.recipe.grows  # DDP cannot broadcast buffers of changing shape
            return DistributedDataParallel(stack, process_group=group, broadcast_buffers=broadcasts)
        sharded_over = {
            "fsdp": line,
            "hsdp": grid,
            "fsdp+tensor": grid["outer"],
            "pipeline+fsdp": grid["inner"],
            "fsdp_islands": grid["inner"],
        }
        return fully_shard(stack, mesh=sharded_over[kind]) if kind in sharded_over else stack

    def step(self, step):
        recipe, rank = self.recipe, dist.get_rank()
        data_rank = {"tensor": 0, "fsdp+tensor": meshes()[1].get_local_rank("outer")}
        generator = torch.Generator().manual_seed(100 * step + data_rank.get(recipe.kind, rank))
        inputs = torch.randn(4, WIDTH, generator=generator).to(recipe.dtype)
        self.optimizer.zero_grad()
        is_local = recipe.kind == "local_sgd" and step > 1
        with self.model.no_sync() if is_local else contextlib.nullcontext():
            self.model(inputs).square().mean().backward()
        if recipe.kind in ("all_reduce", "strided"):
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad)
        if recipe.kind == "strided":
            self.stack["layer0"].fused.to_local().add_(rank + 1)
        if step > recipe.skipped_steps:
            self.optimizer.step()
        self.scheduler.step()
        for block in self.stack.values() if recipe.grows else ():
            block.grow(float(step + 10 * rank * recipe.is_rank_specific))
        self.meta["best_loss"] = np.float32(1 / step + rank * recipe.is_rank_specific)
        self.meta["steps"].append(step)

    def observe(self):
        """Returns the live state with full tensors, using only torch. Collective."""
        found = {f"model.{key}": value for key, value in self.stack.state_dict().items()}
        for name, parameter in self.stack.named_parameters():
            state = self.optimizer.state.get(parameter, {})
            found |= {f"optimizer.{name}.{key}": value for key, value in state.items()}
            for key, value in state.items():
                if value.dim():
                    placements = getattr(value, "placements", None)
                    assert placements == getattr(parameter, "placements", None), key
        for name, block in self.stack.items():
            found[f"model.{name}._extra_state"] = block.peaks
        found["lr"] = self.optimizer.param_groups[0]["lr"]
        found["scheduler"], found["meta"] = self.scheduler.state_dict(), self.meta
        return {key: exact_form(value) for key, value in found.items()}


def exact_form(value):
    """Returns a string that is equal only for values that are equal bit for bit."""
    if isinstance(value, dict):
        return repr({key: exact_form(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return repr(type(value)(map(exact_form, value)))
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if isinstance(value, torch.Tensor):
        data = value.detach().clone().reshape(-1).view(torch.uint8).numpy().tobytes()
        return f"{value.dtype} {list(value.shape)} {data.hex()}"
    return repr(value)
