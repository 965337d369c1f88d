"""Batches that depend on the step alone: not on the world size, nor on where a run resumed."""

import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from elasticd.trainer.checkpoint.state.omissions import record_sampler_use
from elasticd.trainer.seeded_batches import SeededBatches, identity_collate

_FEISTEL_ROUNDS = 6
_FIXED_OPTIONS = {
    "batch_sampler",
    "batch_size",
    "drop_last",
    "generator",
    "in_order",
    "sampler",
    "shuffle",
}


@dataclass(frozen=True)
class _SamplerConfig:
    size: int
    global_batch_size: int
    seed: int
    shuffle: bool


class ElasticSampler:
    """Cuts an endless stream of epochs into global batches.

    Each epoch has every sample once, and a batch may span two epochs. `step` counts the steps
    already done, as `Checkpointer.restore` does. The sampler keeps no position, so a data loader
    that reads ahead cannot put it out of step with a checkpoint. Given to a `Checkpointer`, it
    refuses a resume with another order of samples.
    """

    def __init__(
        self, data: int | Sized, global_batch_size: int, *, seed: int = 0, shuffle: bool = True
    ) -> None:
        size = data if isinstance(data, int) else len(data)
        if size < 1:
            raise ValueError("ElasticSampler needs at least one sample")
        if global_batch_size < 1:
            raise ValueError(f"global_batch_size must be 1 or more, not {global_batch_size}")
        self._config = _SamplerConfig(size, global_batch_size, seed, shuffle)

    @property
    def loss_scale(self) -> float:
        """The factor for a rank's summed loss that makes DDP's mean that of the global batch."""
        return _rank_and_world_size()[1] / self._config.global_batch_size

    def global_batch(self, step: int) -> list[int]:
        return self.local_batch(step, rank=0, world_size=1)

    def local_batch(
        self, step: int, rank: int | None = None, world_size: int | None = None
    ) -> list[int]:
        """One rank's share, by default this one's. Shares differ by one sample at most."""
        own_rank, own_size = _rank_and_world_size()
        rank = own_rank if rank is None else rank
        world_size = own_size if world_size is None else world_size
        if not 0 <= rank < world_size:
            raise ValueError(f"there is no rank {rank} in a world of {world_size}")
        record_sampler_use(self)
        return [sample_id for _, sample_id in self._local_samples(rank, world_size, step)]

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[list[int]]:
        """The sample ids of this rank's batches, from step `start` on."""
        steps = itertools.count(start) if stop is None else range(start, stop)
        return (self.local_batch(step) for step in steps)

    def loader(
        self,
        dataset: Any,
        start: int,
        stop: int | None = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> DataLoader[Any]:
        """Returns a DataLoader of this rank's batches, from step `start` up to `stop`.

        Random augmentation repeats exactly after a resume, if it draws from the global generators
        of Python, numpy or torch. `options`, such as `num_workers`, go to the DataLoader.
        """
        order, (rank, world_size) = self._config, _rank_and_world_size()
        if fixed := sorted(_FIXED_OPTIONS & options.keys()):
            raise ValueError(f"ElasticSampler decides the batches and their order: omit {fixed[0]}")
        if len(dataset) != order.size:
            raise ValueError(
                f"the data set has {len(dataset)} samples and the sampler was made for "
                f"{order.size}: give both the same data set"
            )
        if world_size > order.global_batch_size and collate_fn is None:
            raise ValueError(
                f"a batch of {order.global_batch_size} leaves some of {world_size} ranks without "
                "a sample: raise global_batch_size, or pass a collate_fn that takes an empty list"
            )
        record_sampler_use(self)
        share = functools.partial(self._local_samples, rank, world_size)
        return DataLoader(
            SeededBatches(dataset, share, order.seed, collate_fn or default_collate),
            batch_size=None,
            sampler=range(start, sys.maxsize if stop is None else stop),
            collate_fn=identity_collate,
            generator=torch.Generator(),  # or each start would draw from the restored generator
            **options,
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._config)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changed = [
            f"{name} was {state[name]} and is now {value}"
            for name, value in self.state_dict().items()
            if state[name] != value
        ]
        if changed:
            raise ValueError(f"the order of samples would change: {', '.join(changed)}")

    def _local_samples(self, rank: int, world_size: int, step: int) -> list[tuple[int, int]]:
        """Returns the position in the stream and the id of each sample in one rank's batch."""
        if step < 0:
            raise ValueError(f"step must be 0 or more, not {step}")
        size = self._config.global_batch_size
        positions = range(step * size + rank, (step + 1) * size, world_size)
        return [(position, self._sample_at(position)) for position in positions]

    def _sample_at(self, position: int) -> int:
        order = self._config
        epoch, index = divmod(position, order.size)
        return _permute(index, order.size, f"{order.seed} {epoch}") if order.shuffle else index


def _rank_and_world_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))


def _permute(index: int, size: int, key: str) -> int:
    """A Feistel network, applied until the result is in range.

    It needs no table, and no library's generator, whose stream may change between releases.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "big") & mask)
        index = left << bits | right
        if index < size:
            return index
