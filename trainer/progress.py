"""`Progress`: steps and planned stops, for a trainer that has its own checkpoints."""

import contextlib
import operator
import os
import time
from collections.abc import Iterator

from elasticd.agent.guest import wire
from elasticd.agent.snapshots import messages
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.desk import Desk, connect
from elasticd.trainer.link import Link
from elasticd.trainer.phases import phase
from elasticd.trainer.restart import unwinding

_SAVE_S, _LAST_SAVE_S = 3600.0, 600.0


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
        self._link: Link | None = None
        self._desk: Desk | None = None
        self._stalled_s = 0.0
        self._is_stopping = False
        rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self._link, self._desk = connect(messages.Open("", rank, size, 1, []), Copier([]))
        if self._desk:
            self._desk.pass_step(step)
            if rank == 0:
                self._desk.tell(messages.Describe(None, None, step, None))
        if self._link:
            unwinding.still_open.add(self.close)
            self._link.tell(wire.Resumed(step, "disk" if step else None))

    def step_done(self, step: int) -> bool:
        """Returns whether to save this step, for a planned stop or `elasticctl checkpoint`. All
        ranks get the same answer."""
        unwinding.check()
        step = operator.index(step)
        if self._link:
            self._link.offer(wire.Stepped(step, self._stalled_s))
        if self._desk is None:
            return False
        self._desk.pass_step(step)
        is_called, stops = self._desk.answer_call(step)
        self._is_stopping = self._is_stopping or stops
        return is_called

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """At a planned stop it does not return: the worker is signalled, or exits with 75."""
        began, is_last = time.monotonic(), self._is_stopping
        with phase("saving for a stop", _LAST_SAVE_S) if is_last else phase("saving", _SAVE_S):
            yield
        self._stalled_s += time.monotonic() - began
        if self._link:
            self._link.tell(wire.Saved(operator.index(step)))
        if self._desk and is_last:
            with phase("stopping", None):
                self._desk.park()

    def close(self) -> None:
        unwinding.still_open.discard(self.close)
        if self._desk:
            self._desk.close()
        if self._link:
            self._link.connection.close()
        self._desk = self._link = None
