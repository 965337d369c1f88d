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

from elasticd.trainer.checkpoint.sharding import ddp, dtensor_layout
from elasticd.trainer.checkpoint.sharding.tensor_roles import TensorClassifier, TensorRole
from elasticd.trainer.checkpoint.state import leaf_codec, optimizers, tree
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.state.wrappers import PerRank, Replicated
from elasticd.trainer.collectives import Collectives
from elasticd.trainer.torch_private import local_shard

ReplicaRanks = tuple[int, ...]  # ranks that have the same data, in order
TensorsByPath = Mapping[tree.KeyPath, torch.Tensor]

_SAMPLED_ELEMENTS = 16  # of each tensor


@dataclass(frozen=True)
class TensorReplication:
    role: TensorRole
    replica_ranks: ReplicaRanks | None  # None if this rank must save its own copy


class ReplicationAnalyzer:
    def __init__(self, state: StatefulObjects, ranks: Collectives) -> None:
        self._state = state
        self._collectives = ranks
        self._ddp_models = [
            module
            for name in state.modules
            for module in state.objects[name].modules()
            if isinstance(module, DistributedDataParallel)
        ]
        for model in self._ddp_models:
            ddp.track_gradient_sync(model)
        self._confirmed_equal: set[tuple[str, ReplicaRanks]] | None = (
            None  # by the first comparison
        )

    def cache_key(self) -> list[bool]:
        """Returns a value that changes whenever `decide` may give another answer."""
        return [ddp.keeps_replicas_equal(model) for model in self._ddp_models]

    def analyze(self, tensors: TensorsByPath) -> dict[tree.KeyPath, TensorReplication]:
        """The first call is collective."""
        roles, structure = (
            TensorClassifier(self._state),
            _DeclaredReplication(self._state, self._collectives),
        )
        for model in filter(ddp.keeps_replicas_equal, self._ddp_models):
            structure.add_ddp(model)
        claims = {}
        for path, tensor in tensors.items():
            role = roles.classify(path, tensor)
            claims[path] = TensorReplication(role, structure.replica_ranks(path, tensor, role))
        if self._confirmed_equal is None:
            self._confirmed_equal = self._compare_replicas(tensors, claims, structure)
        for path, claim in claims.items():
            if (
                len(claim.replica_ranks or ()) > 1
                and (path[0], claim.replica_ranks) not in self._confirmed_equal
            ):
                claims[path] = TensorReplication(claim.role, None)
        return claims

    def tensors_to_sample(
        self, tensors: TensorsByPath, sharings: Mapping[tree.KeyPath, TensorReplication]
    ) -> list[tuple[tree.KeyPath, ReplicaRanks]]:
        """Returns the shared tensors of which each snapshot needs a sample.

        The state of torch's own optimizers needs none: if it differs, so do their parameters.
        """
        saved = set(map(id, tensors.values()))
        found = []
        for path, sharing in sharings.items():
            optimizer = self._state.optimizers.get(str(path[0]))
            follows_parameter = (
                optimizer is not None
                and optimizers.is_builtin(optimizer)
                and id(sharing.role.parameter) in saved
            )
            if sharing.replica_ranks and len(sharing.replica_ranks) > 1 and not follows_parameter:
                found.append((path, sharing.replica_ranks))
        return found

    def _compare_replicas(
        self,
        tensors: TensorsByPath,
        claims: dict[tree.KeyPath, TensorReplication],
        structure: "_DeclaredReplication",
    ) -> set[tuple[str, ReplicaRanks]]:
        """Returns the objects whose shared tensors are equal now, and on which ranks."""
        if not self._collectives.is_connected:
            return set()
        hashes: dict[tuple[str, ReplicaRanks], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        for path, claim in claims.items():
            if claim.replica_ranks and len(claim.replica_ranks) > 1:
                tensor = tensors[path]
                data = (
                    sample_elements(local_shard(tensor)) if isinstance(tensor, DTensor) else tensor
                )
                hashes[str(path[0]), claim.replica_ranks].update(
                    f"{path} {leaf_codec.tensor_digest(data)}".encode()
                )
        # An optimizer may have no state yet. torch's own will give all replicas the same, but
        # another may keep a parameter's state on one rank alone.
        for name, optimizer in self._state.optimizers.items():
            if optimizers.is_builtin(optimizer):
                settings = repr(optimizers.initial_hyperparameters(optimizer)).encode()
                expected = defaultdict(list)
                for key, parameter in self._state.optimizer_parameters(name).items():
                    for holders in structure.optimizer_state_ranks(parameter):
                        expected[holders].append(key)
                for holders, keys in expected.items():
                    hashes[name, holders].update(settings + repr(keys).encode())
        everyone = self._collectives.all_gather(
            {replica_key(*key): one.hexdigest() for key, one in hashes.items()}
        )
        unequal = set()
        for name, holders in hashes:
            key, members = replica_key(name, holders), set(holders)
            if len({own.get(key) for rank, own in enumerate(everyone) if rank in members}) > 1:
                unequal.add((name, holders))
        # Where the parameters differ, their optimizer's state will differ too.
        diverged = {holders for name, holders in unequal if name in self._state.modules}
        return {key for key in hashes if key not in unequal and key[1] not in diverged}


class _DeclaredReplication:
    """What DDP, the placements and the user's wrappers say about the parameters."""

    def __init__(self, state: StatefulObjects, ranks: Collectives) -> None:
        self._state = state
        self._all_ranks = tuple(range(ranks.world_size))
        self._shard_ranks = functools.cache(dtensor_layout.replica_ranks)
        self._replicas: dict[int, ReplicaRanks] = {}  # by the parameter's id
        self._per_rank: set[int] = set()
        for name in state.modules:
            parameters = list(map(id, state.objects[name].parameters()))
            if Replicated in state.wrappers[name]:
                self._replicas |= dict.fromkeys(parameters, self._all_ranks)
            elif PerRank in state.wrappers[name]:
                self._per_rank.update(parameters)

    def add_ddp(self, model: DistributedDataParallel) -> None:
        if dist.is_initialized():  # a script may destroy its groups before the last save
            holders = tuple(sorted(dist.get_process_group_ranks(model.process_group)))
            self._replicas |= dict.fromkeys(map(id, ddp.replicated_parameters(model)), holders)

    def replica_ranks(
        self, path: tree.KeyPath, tensor: torch.Tensor, role: TensorRole
    ) -> ReplicaRanks | None:
        options, parameter = self._state.wrappers[str(path[0])], role.parameter
        may_share = role.is_weight and not (PerRank in options or id(parameter) in self._per_rank)
        if isinstance(tensor, DTensor):
            holders = self._shard_ranks(tensor.device_mesh, tensor.placements)
            return holders if may_share or len(holders) <= 1 else None
        if not may_share:
            return None
        if isinstance(parameter, DTensor):
            is_step_count = path[-1] == "step" and tensor.dim() == 0
            return (self._mesh_ranks(parameter) or None) if is_step_count else None
        return self._all_ranks if Replicated in options else self._replicas.get(id(parameter))

    def optimizer_state_ranks(self, parameter: torch.Tensor) -> list[ReplicaRanks]:
        """Returns the sets of ranks that will share an optimizer's state for `parameter`."""
        if isinstance(parameter, DTensor):
            of_shard = self._shard_ranks(parameter.device_mesh, parameter.placements)
            return [of_shard, self._mesh_ranks(parameter)]
        return [self._replicas[id(parameter)]] if id(parameter) in self._replicas else []

    def _mesh_ranks(self, tensor: DTensor) -> ReplicaRanks:
        return self._shard_ranks(tensor.device_mesh, (Replicate(),) * tensor.device_mesh.ndim)


def replica_key(name: str, holders: ReplicaRanks) -> str:
    """Names an object's shared tensors on one set of ranks, briefly at any world size."""
    return f"{name} {_ranks_digest(holders)}"


@functools.lru_cache(maxsize=256)
def _ranks_digest(holders: ReplicaRanks) -> str:
    return xxhash.xxh3_64_hexdigest(repr(holders).encode())


def sample_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a few elements from all over the tensor, without copying them if it can."""
    size = tensor.numel()
    count, stride = min(size, _SAMPLED_ELEMENTS), max(1, (size - 1) // (_SAMPLED_ELEMENTS - 1))
    if tensor.is_contiguous():
        return tensor.as_strided((count,), (stride,))
    return tensor.take(torch.arange(count, device=tensor.device) * stride)
