"""The `torchrun.handlers` entry point for `--rdzv-backend=etcd-v3`.

torch loads this module in every process, so it imports the handler only when one is created.
"""

from collections.abc import Callable
from typing import Any


def creator() -> Callable[[Any], Any]:
    def create(parameters: Any) -> Any:
        from elasticd.launchers.torchrun_handler import EtcdRendezvousHandler

        return EtcdRendezvousHandler(parameters)

    return create
