"""Reports the steps and saves of a trainer that writes its own checkpoints."""

import contextlib
import os
import time
from collections.abc import Iterator

from elasticd.agent.runtime.ipc import snapshot_messages, worker_messages
from elasticd.agent.runtime.ipc.worker_messages import PhaseKind
from elasticd.trainer.client.connection import AgentConnection
from elasticd.trainer.client.phases import library_phase
from elasticd.trainer.client.step_barrier import BarrierOutcome, StepBarrier, request_session

_SAVE_TIMEOUT_S = 3600.0
_FINAL_SAVE_TIMEOUT_S = 600.0


class StepReporter:
    def __init__(self, agent: AgentConnection | None, barrier: StepBarrier | None) -> None:
        """`barrier` is None if the agent has refused the session."""
        self._agent = agent
        self._barrier = barrier
        self.stalled_s = 0.0  # the total time for which saves and snapshots have blocked training
        self.is_stopping = False  # the rank has reached the last step before a planned stop

    @classmethod
    def without_snapshots(cls, step: int) -> "StepReporter":
        """Opens a session that has only step barriers, for a trainer that has resumed at `step`."""
        rank = int(os.environ.get("RANK", "0"))
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        request = snapshot_messages.OpenSession.for_barrier_only(rank, world_size)
        agent, session = request_session(request)
        if agent is None:
            return cls(None, None)
        barrier = StepBarrier(agent) if session else None
        if barrier:
            barrier.advance_to_step(step)
            if rank == 0:
                agent.send(snapshot_messages.DescribeCheckpointer.for_barrier_only(step))
        agent.send(worker_messages.TrainingResumed(step, "disk" if step else None))
        return cls(agent, barrier)

    @property
    def has_agent(self) -> bool:
        return self._agent is not None

    def step_done(self, step: int) -> BarrierOutcome:
        if self._agent:
            self._agent.try_send(worker_messages.StepCompleted(step, self.stalled_s))
        if self._barrier is None:
            return BarrierOutcome(should_save=False, should_stop=False)
        self._barrier.advance_to_step(step)
        outcome = self._barrier.pop_barrier(step)
        self.is_stopping = self.is_stopping or outcome.should_stop
        return outcome

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        began, stalled_s = time.monotonic(), self.stalled_s  # the block may take a snapshot too
        if self.is_stopping:
            saving = library_phase(
                "saving for a stop", _FINAL_SAVE_TIMEOUT_S, PhaseKind.SAVE_FOR_STOP
            )
        else:
            saving = library_phase("saving", _SAVE_TIMEOUT_S, PhaseKind.STORAGE)
        with saving:
            yield
        self.stalled_s = stalled_s + time.monotonic() - began
        if self._agent:
            self._agent.send(worker_messages.CheckpointSaved(step))

    def exit_if_stopping(self) -> None:
        """At a planned stop, waits for the stop signal or exits with status 75."""
        if self._barrier and self.is_stopping:
            with library_phase("stopping", None, PhaseKind.STOPPING):
                self._barrier.wait_for_stop()

    def close(self) -> None:
        if self._barrier:
            self._barrier.close()
        if self._agent:
            self._agent.connection.close()
        self._barrier = self._agent = None
