"""The `torchrun.handlers` entry point. torch loads it in every process, so it imports nothing."""

from collections.abc import Callable
from typing import Any


def creator() -> Callable[[Any], Any]:
    def create(parameters: Any) -> Any:
        from elasticd.torchrun_etcd import Handler

        return Handler(parameters)

    return create
