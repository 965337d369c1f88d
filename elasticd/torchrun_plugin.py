"""The `torchrun.handlers` entry point. torch loads it in every process, so it imports nothing."""

from collections.abc import Callable
from typing import Any


def creator() -> Callable[[Any], Any]:
    def create(parameters: Any) -> Any:
        from elasticd.launchers.torchrun_handler import EtcdRendezvousHandler

        return EtcdRendezvousHandler(parameters)

    return create
