"""How the ranks share the results of start-up work. Values travel as JSON, never as pickles."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elasticd.trainer import phase
from elasticd.trainer.dpo.errors import InputError, RunError

_TIMEOUT = timedelta(hours=24)  # the work may be tokenising a large file


class StartupCollectives:
    """Every method is collective. Without a process group, there is one rank."""

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def run_on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Returns every rank's result. An InputError or RunError on any rank is raised on all."""
        with phase("waiting for the other ranks", _TIMEOUT):
            try:
                own = {"result": work()}
            except (InputError, RunError) as error:
                own = {"error": str(error), "is_input_error": isinstance(error, InputError)}
            outcomes = self._all_gather_json(own)
        for outcome in outcomes:
            if "error" in outcome:
                raise (InputError if outcome["is_input_error"] else RunError)(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def run_on_rank0(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the first rank, and gives every rank its result or its error."""
        return self.run_on_all(lambda: work() if self.rank == 0 else None)[0]

    def all_reduce_max(self, number: int) -> int:
        result = torch.tensor(number)
        if self.size > 1:
            dist.all_reduce(result, dist.ReduceOp.MAX, self._group)
        return int(result)

    def _all_gather_json(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        padded = bytearray(text.ljust(self.all_reduce_max(len(text))))
        own = torch.frombuffer(padded, dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own, self._group)
        return [json.loads(one.numpy().tobytes()) for one in gathered]
