"""Batches that depend on the step alone: not on the world size, nor on where a run resumed."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sized
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist

_ROUNDS = 6


@dataclass(frozen=True)
class _Order:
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
        self._order = _Order(size, global_batch_size, seed, shuffle)

    def global_batch(self, step: int) -> list[int]:
        return [self._sample_at(position) for position in self._positions(step)]

    def local_batch(
        self, step: int, rank: int | None = None, world_size: int | None = None
    ) -> list[int]:
        """One rank's share, by default this one's. Shares differ by one sample at most."""
        if dist.is_initialized():
            own_rank, own_size = dist.get_rank(), dist.get_world_size()
        else:
            own_rank, own_size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        rank = own_rank if rank is None else rank
        world_size = own_size if world_size is None else world_size
        if not 0 <= rank < world_size:
            raise ValueError(f"there is no rank {rank} in a world of {world_size}")
        return [self._sample_at(position) for position in self._positions(step)[rank::world_size]]

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[list[int]]:
        """This rank's batches from a step on, as a DataLoader's `batch_sampler` takes them."""
        steps = itertools.count(start) if stop is None else range(start, stop)
        return (self.local_batch(step) for step in steps)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._order)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changed = [
            f"{name} was {state[name]} and is now {value}"
            for name, value in self.state_dict().items()
            if state[name] != value
        ]
        if changed:
            raise ValueError(f"the order of samples would change: {', '.join(changed)}")

    def _positions(self, step: int) -> range:
        if step < 0:
            raise ValueError(f"step must be 0 or more, not {step}")
        size = self._order.global_batch_size
        return range(step * size, (step + 1) * size)

    def _sample_at(self, position: int) -> int:
        order = self._order
        epoch, index = divmod(position, order.size)
        return _permute(index, order.size, f"{order.seed} {epoch}") if order.shuffle else index


def _permute(index: int, size: int, key: str) -> int:
    """A Feistel network, applied until the result is in range.

    It needs no table, and no library's generator, whose stream may change between releases.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "big") & mask)
        index = left << bits | right
        if index < size:
            return index
