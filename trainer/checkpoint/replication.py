"""Decides which tensors are the same on several ranks, so that one rank can save them for all.

Only structure makes a tensor shared: DDP, a DTensor's placements, or `Replicated`. Comparisons can
only take that back. The ranks compare their shared tensors at the first snapshot, and every
snapshot carries a sample of them, by which a save or a restore notices replicas that differ.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

from elasticd.trainer.checkpoint import ddp, optimizers, shards, tree, values
from elasticd.trainer.checkpoint.options import PerRank, Replicated
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.roles import Role, Roles
from elasticd.trainer.checkpoint.stateful import State
from elasticd.trainer.torch_private import local_shard

Holders = tuple[int, ...]  # ranks that have the same data, in order
Tensors = Mapping[tree.Path, torch.Tensor]

_SAMPLED_ELEMENTS = 16  # of each tensor


@dataclass(frozen=True)
class Sharing:
    role: Role
    holders: Holders | None  # None if this rank must save its own copy


class Replication:
    def __init__(self, state: State, ranks: Ranks) -> None:
        self._state = state
        self._ranks = ranks
        self._ddp_models = [
            module
            for name in state.modules
            for module in state.objects[name].modules()
            if isinstance(module, DistributedDataParallel)
        ]
        for model in self._ddp_models:
            ddp.watch(model)
        self._confirmed: set[tuple[str, Holders]] | None = None  # by the first comparison

    def structure(self) -> list[bool]:
        """Returns a value that changes whenever `decide` may give another answer."""
        return [ddp.keeps_replicas_equal(model) for model in self._ddp_models]

    def decide(self, tensors: Tensors) -> dict[tree.Path, Sharing]:
        """The first call is collective."""
        roles, structure = Roles(self._state), _Structure(self._state, self._ranks)
        for model in filter(ddp.keeps_replicas_equal, self._ddp_models):
            structure.add_ddp(model)
        claims = {}
        for path, tensor in tensors.items():
            role = roles.of(path, tensor)
            claims[path] = Sharing(role, structure.holders(path, tensor, role))
        if self._confirmed is None:
            self._confirmed = self._compare(tensors, claims, structure)
        for path, claim in claims.items():
            if len(claim.holders or ()) > 1 and (path[0], claim.holders) not in self._confirmed:
                claims[path] = Sharing(claim.role, None)
        return claims

    def to_sample(
        self, tensors: Tensors, sharings: Mapping[tree.Path, Sharing]
    ) -> list[tuple[tree.Path, Holders]]:
        """Returns the shared tensors of which each snapshot needs a sample.

        The state of torch's own optimizers needs none: if it differs, so do their parameters.
        """
        saved = set(map(id, tensors.values()))
        found = []
        for path, sharing in sharings.items():
            optimizer = self._state.optimizers.get(str(path[0]))
            follows_parameter = (
                optimizer is not None
                and optimizers.is_torchs_own(optimizer)
                and id(sharing.role.parameter) in saved
            )
            if sharing.holders and len(sharing.holders) > 1 and not follows_parameter:
                found.append((path, sharing.holders))
        return found

    def _compare(
        self, tensors: Tensors, claims: dict[tree.Path, Sharing], structure: "_Structure"
    ) -> set[tuple[str, Holders]]:
        """Returns the objects whose shared tensors are equal now, and on which ranks."""
        if not self._ranks.can_talk:
            return set()
        hashes: dict[tuple[str, Holders], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        for path, claim in claims.items():
            if claim.holders and len(claim.holders) > 1:
                tensor = tensors[path]
                data = sample(local_shard(tensor)) if isinstance(tensor, DTensor) else tensor
                hashes[str(path[0]), claim.holders].update(f"{path} {values.digest(data)}".encode())
        # An optimizer may have no state yet. torch's own will give all replicas the same, but
        # another may keep a parameter's state on one rank alone.
        for name, optimizer in self._state.optimizers.items():
            if optimizers.is_torchs_own(optimizer):
                settings = repr(optimizers.first_settings(optimizer)).encode()
                expected = defaultdict(list)
                for key, parameter in self._state.parameters_of(name).items():
                    for holders in structure.holders_of_state(parameter):
                        expected[holders].append(key)
                for holders, keys in expected.items():
                    hashes[name, holders].update(settings + repr(keys).encode())
        everyone = self._ranks.gather({label(*key): one.hexdigest() for key, one in hashes.items()})
        unequal = set()
        for name, holders in hashes:
            key, members = label(name, holders), set(holders)
            if len({own.get(key) for rank, own in enumerate(everyone) if rank in members}) > 1:
                unequal.add((name, holders))
        # Where the parameters differ, their optimizer's state will differ too.
        diverged = {holders for name, holders in unequal if name in self._state.modules}
        return {key for key in hashes if key not in unequal and key[1] not in diverged}


class _Structure:
    """What DDP, the placements and the user's wrappers say about the parameters."""

    def __init__(self, state: State, ranks: Ranks) -> None:
        self._state = state
        self._everyone = tuple(range(ranks.size))
        self._of_shard = functools.cache(shards.holders)
        self._replicas: dict[int, Holders] = {}  # by the parameter's id
        self._per_rank: set[int] = set()
        for name in state.modules:
            parameters = list(map(id, state.objects[name].parameters()))
            if Replicated in state.options[name]:
                self._replicas |= dict.fromkeys(parameters, self._everyone)
            elif PerRank in state.options[name]:
                self._per_rank.update(parameters)

    def add_ddp(self, model: DistributedDataParallel) -> None:
        if dist.is_initialized():  # a script may destroy its groups before the last save
            holders = tuple(sorted(dist.get_process_group_ranks(model.process_group)))
            self._replicas |= dict.fromkeys(map(id, ddp.replicated_parameters(model)), holders)

    def holders(self, path: tree.Path, tensor: torch.Tensor, role: Role) -> Holders | None:
        options, parameter = self._state.options[str(path[0])], role.parameter
        may_share = role.is_weight and not (PerRank in options or id(parameter) in self._per_rank)
        if isinstance(tensor, DTensor):
            holders = self._of_shard(tensor.device_mesh, tensor.placements)
            return holders if may_share or len(holders) <= 1 else None
        if not may_share:
            return None
        if isinstance(parameter, DTensor):
            is_step_count = path[-1] == "step" and tensor.dim() == 0
            return (self._of_mesh(parameter) or None) if is_step_count else None
        return self._everyone if Replicated in options else self._replicas.get(id(parameter))

    def holders_of_state(self, parameter: torch.Tensor) -> list[Holders]:
        """Returns the sets of ranks that will share an optimizer's state for `parameter`."""
        if isinstance(parameter, DTensor):
            of_shard = self._of_shard(parameter.device_mesh, parameter.placements)
            return [of_shard, self._of_mesh(parameter)]
        return [self._replicas[id(parameter)]] if id(parameter) in self._replicas else []

    def _of_mesh(self, tensor: DTensor) -> Holders:
        return self._of_shard(tensor.device_mesh, (Replicate(),) * tensor.device_mesh.ndim)


def label(name: str, holders: Holders) -> str:
    """Names an object's shared tensors on one set of ranks, briefly at any world size."""
    return f"{name} {_digest_of(holders)}"


@functools.lru_cache(maxsize=256)
def _digest_of(holders: Holders) -> str:
    return xxhash.xxh3_64_hexdigest(repr(holders).encode())


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a few elements from all over the tensor, without copying them if it can."""
    size = tensor.numel()
    count, stride = min(size, _SAMPLED_ELEMENTS), max(1, (size - 1) // (_SAMPLED_ELEMENTS - 1))
    if tensor.is_contiguous():
        return tensor.as_strided((count,), (stride,))
    return tensor.take(torch.arange(count, device=tensor.device) * stride)
