"""The collectives with which the ranks share the results and errors of start-up work."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from elasticd.trainer import phase
from elasticd.trainer.collectives import Collectives
from elasticd.trainer.dpo.errors import InputError, RunError

_TIMEOUT = timedelta(hours=24)  # tokenizing a large file can take hours


class StartupCollectives(Collectives):
    """Raises an InputError or a RunError on all ranks, and declares each wait as a phase.

    The phase keeps the agent from taking a long wait for a hang.
    """

    def __init__(self) -> None:
        super().__init__([InputError, RunError], _TIMEOUT)

    def run_on_all(self, work: Callable[[], Any]) -> list[Any]:
        with phase("waiting for the other ranks", _TIMEOUT):
            return super().run_on_all(work)

    def run_on_rank0(self, work: Callable[[], Any]) -> Any:
        with phase("waiting for the other ranks", _TIMEOUT):
            return super().run_on_rank0(work)
