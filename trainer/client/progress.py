"""`Progress`: steps and planned stops, for a trainer that has its own checkpoints."""

import contextlib
import operator
import os
import time
from collections.abc import Iterator

from elasticd.agent.runtime.ipc import snapshot_messages, worker_messages
from elasticd.trainer.checkpoint.snapshot_client import SnapshotClient, open_session
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client import interrupt
from elasticd.trainer.client.connection import AgentConnection
from elasticd.trainer.client.phases import phase

_SAVE_TIMEOUT_S, _FINAL_SAVE_TIMEOUT_S = 3600.0, 600.0


class Progress:
    """Every rank makes the same calls. Without an agent, they do nothing.

    progress = Progress(start)
    for step in range(start + 1, 1001):
        train_one_step()
        if progress.step_done(step) or step % 100 == 0:
            with progress.saving(step):
                save()
    """

    def __init__(self, step: int = 0) -> None:
        """`step` is the one that the trainer has resumed from."""
        step = operator.index(step)
        self._agent: AgentConnection | None = None
        self._snapshot_client: SnapshotClient | None = None
        self._stalled_s = 0.0
        self._is_stopping = False
        rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self._agent, self._snapshot_client = open_session(
            snapshot_messages.OpenSession("", rank, size, 1, []), Stager([])
        )
        if self._snapshot_client:
            self._snapshot_client.advance_to_step(step)
            if rank == 0:
                self._snapshot_client.send(
                    snapshot_messages.DescribeCheckpointer(None, None, step, None)
                )
        if self._agent:
            interrupt.close_callbacks.add(self.close)
            self._agent.send(worker_messages.TrainingResumed(step, "disk" if step else None))

    def step_done(self, step: int) -> bool:
        """Returns whether to save this step, for a planned stop or `elasticctl checkpoint`. All
        ranks get the same answer."""
        interrupt.raise_if_requested()
        step = operator.index(step)
        if self._agent:
            self._agent.try_send(worker_messages.StepCompleted(step, self._stalled_s))
        if self._snapshot_client is None:
            return False
        self._snapshot_client.advance_to_step(step)
        is_called, stops = self._snapshot_client.pop_barrier(step)
        self._is_stopping = self._is_stopping or stops
        return is_called

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """At a planned stop it does not return: the worker is signalled, or exits with 75."""
        began, is_last = time.monotonic(), self._is_stopping
        with (
            phase("saving for a stop", _FINAL_SAVE_TIMEOUT_S)
            if is_last
            else phase("saving", _SAVE_TIMEOUT_S)
        ):
            yield
        self._stalled_s += time.monotonic() - began
        if self._agent:
            self._agent.send(worker_messages.CheckpointSaved(operator.index(step)))
        if self._snapshot_client and is_last:
            with phase("stopping", None):
                self._snapshot_client.wait_for_stop()

    def close(self) -> None:
        interrupt.close_callbacks.discard(self.close)
        if self._snapshot_client:
            self._snapshot_client.close()
        if self._agent:
            self._agent.connection.close()
        self._snapshot_client = self._agent = None
