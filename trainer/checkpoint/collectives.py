"""How the ranks agree: small JSON values over a gloo group that training does not use."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elasticd.trainer.checkpoint.errors import CheckpointError

# Ranks wait here while the slowest reads or writes its share of a checkpoint.
_TIMEOUT = timedelta(hours=1)


class Collectives:
    def __init__(self) -> None:
        """Collective, if there is a process group."""
        distributed = dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.world_size = dist.get_world_size() if distributed else 1
        self._default_group = dist.group.WORLD
        self._group = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.world_size > 1 else None
        )

    @property
    def is_connected(self) -> bool:
        """False once the script has destroyed its process groups."""
        return self._group is not None and dist.group.WORLD is self._default_group

    def all_gather(self, value: Any) -> list[Any]:
        if not self.is_connected:
            return [value]
        data = _encode(value)
        longest = torch.tensor(len(data))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self._group)
        padded = torch.nn.functional.pad(data, (0, int(longest) - len(data)), value=ord(" "))
        everyone = [torch.empty_like(padded) for _ in range(self.world_size)]
        dist.all_gather(everyone, padded, group=self._group)
        return [_decode(one) for one in everyone]

    def run_on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Gathers the results. A `CheckpointError` on any rank is raised on all."""
        return [_result_or_raise(outcome) for outcome in self.all_gather(_run_catching(work))]

    def run_on_rank0(self, work: Callable[[], Any]) -> Any:
        """Every rank gets the first one's result, or its `CheckpointError`."""
        data = _encode(_run_catching(work) if self.rank == 0 else None)
        if self.is_connected:
            length = torch.tensor(len(data))
            dist.broadcast(length, 0, group=self._group)
            data = data if self.rank == 0 else torch.empty(int(length), dtype=torch.uint8)
            dist.broadcast(data, 0, group=self._group)
        return _result_or_raise(_decode(data) or {"result": None})

    def close(self) -> None:
        if self.is_connected:
            dist.destroy_process_group(self._group)
        self._group = self._default_group = None


def _run_catching(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except CheckpointError as error:
        return {"error": str(error)}


def _result_or_raise(outcome: dict[str, Any]) -> Any:
    if "error" in outcome:
        raise CheckpointError(outcome["error"])
    return outcome["result"]


def _encode(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode(data: torch.Tensor) -> Any:
    return json.loads(data.numpy().tobytes())
