"""`TrainerSession`: snapshots and progress reports for one training call of a framework."""

import contextlib
import operator
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from elasticd.agent.runtime.ipc import worker_messages
from elasticd.agent.runtime.ipc.profile import ProfileSettings, ResumePoint
from elasticd.trainer.client import connection, interrupt, step_barrier
from elasticd.trainer.client.step_reporter import StepReporter
from elasticd.trainer.frameworks.call_site import TrainingCall
from elasticd.trainer.frameworks.snapshots import TrainerSnapshots

_MAX_REASON_CHARS = 1000
_DIRECTORY_CHECK_S = 5.0  # for the leader to scan the trainer's directory, and to end the job
_SCRIPT_HAS_SESSION = "the script has a Checkpointer, a Progress or another training call open"


class TrainerSession:
    """Adds snapshots to a trainer that writes its own checkpoints. All ranks make the same calls.

    A problem with snapshots never reaches the trainer. It turns them off on all ranks, and
    `elasticctl status` shows the reason. Without a profile, the session acts as a `Progress`.

    Arguments:

    - `identity`: JSON values that tell this training call from others, such as the trainer's class
      and its hyperparameters. A snapshot is restored only into a call that has the same identity,
      and that the script makes from the same place. So create the session within that call.
    - `directory` and `versions_root`: where the trainer saves. See `TrainerAttached`.
    - `world_size`: the number of ranks that make this call, if the trainer knows it.
    """

    _has_any_started = False  # in this process

    def __init__(
        self,
        identity: Mapping[str, object],
        directory: str = "",
        versions_root: str = "",
        world_size: int | None = None,
    ) -> None:
        self.directory = directory
        self.versions_root = versions_root
        self._world_size = world_size
        self._profile = ProfileSettings.from_environment()
        self._agent = connection.connect() if self._profile else None
        self._reporter = StepReporter(None, None)
        self._snapshots: TrainerSnapshots | None = None
        self._off_reason = ""
        self._has_promised = False  # `snapshot_step` has returned a step
        self._ready_step: int | None = None  # of the last `state_ready`
        self._has_taken_last = False
        self._is_snapshot_wanted = False  # at the next `state_ready`, whatever the interval
        self._is_save_pending = False  # a planned stop waits for the trainer's save
        if self._agent and self._profile and self._profile.snapshot_every == 0:
            self._off_reason = "--snapshot-every is 0"
        elif self._agent:
            try:
                self._call = TrainingCall.from_stack(identity)
            except Exception as error:
                self._off_reason = f"{type(error).__name__}: {error}"

    @property
    def takes_snapshots(self) -> bool:
        """False without a profile, or after a fallback, of which a rank may learn a step late."""
        return self._agent is not None and not self._off_reason

    def snapshot_step(self) -> int | None:
        """Returns the step of the newest snapshot. It needs the process group, but no state.

        A trainer can then skip loading a checkpoint of its own that is no newer. If the snapshot
        proves unusable, or the trainer then starts without snapshots, the snapshot is discarded and
        the workers are restarted. That is not charged to the restart budget, and the new workers
        load the trainer's checkpoint.
        """
        snapshots = self._open_snapshots(is_last_chance=False)
        step = snapshots.newest_step if snapshots else None
        self._has_promised = step is not None
        return step

    def start(
        self, trainer_step: int, state: Mapping[str, Any], oldest_step: int | None = None
    ) -> int | None:
        """Loads the newest snapshot into `state`, unless it is older than `trainer_step`.

        Returns the snapshot's step, or None if the state is unchanged. If a load fails, the state
        may be partly changed, so the call does not return: see `snapshot_step`.

        `oldest_step` also allows a snapshot that is a little older than the trainer's checkpoint.
        """
        trainer_step = operator.index(trainer_step)
        oldest_step = trainer_step if oldest_step is None else oldest_step
        snapshots = self._open_snapshots(is_last_chance=True)
        if snapshots and self._profile:
            try:
                snapshots.set_state(state, self._profile.snapshot_every)
            except Exception as error:
                self._off_reason = f"the state cannot be saved: {error}"
            else:
                self._report_status()
                self._reporter = snapshots.reporter
                restored_step = snapshots.restore(trainer_step, oldest_step, self._has_promised)
                self._wait_for_directory_check(restored_step or trainer_step)
                return restored_step
        self.start_without_snapshots(trainer_step, self._off_reason)
        return None

    def reload(self) -> None:
        """Loads the snapshot that `start` has restored once more. Call it before the first step."""
        if self._snapshots:
            self._snapshots.reload()

    def start_without_snapshots(self, trainer_step: int, reason: str) -> None:
        """Relies on the trainer's own checkpoints. `elasticctl status` shows the reason."""
        if self._snapshots and self._has_promised:
            self._snapshots.discard_and_restart(reason)
        self._release()
        if self._agent and not self._is_session_free():
            return
        self._off_reason = self._off_reason or reason
        self._reporter = StepReporter.without_snapshots(operator.index(trainer_step))
        if self._reporter.has_agent:  # a program that a worker has started has none
            self._report_status()
            self._hold_session()
            self._wait_for_directory_check(trainer_step)

    def step_done(self, step: int) -> bool:
        """Reports the step, and returns whether the trainer must save a checkpoint of its own."""
        interrupt.raise_if_requested()
        outcome = self._reporter.step_done(operator.index(step))
        self._is_snapshot_wanted |= outcome.should_save or outcome.should_stop
        self._is_save_pending |= outcome.should_save and outcome.should_stop
        return outcome.should_save or self._is_save_pending

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Marks the block in which the trainer saves a checkpoint of its own."""
        step, was_save_pending = operator.index(step), self._is_save_pending
        with self._reporter.saving(step):
            yield
        if self._snapshots:
            self._snapshots.report_trainer_save(step)
        if was_save_pending:
            self._is_save_pending = False
        # A restart would otherwise use this checkpoint, which may be less exact than a snapshot.
        self._is_snapshot_wanted |= step != self._ready_step
        self._exit_if_ready_to_stop()

    def state_ready(self, step: int, is_last: bool = False) -> None:
        """Takes a snapshot if one is due. Call it after `step_done`, when the step is complete.

        At a planned stop, the worker ends once this call and the trainer's save are both done. If
        this call comes first, the agents write the snapshot while the trainer saves. If the grace
        period is too short for the trainer's save, `step_done` does not ask for one.

        `is_last` says that training ends here. The step is then snapshotted in any case, so that a
        crash in the rest of the script repeats no step.
        """
        snapshots, step = self._snapshots, operator.index(step)
        if snapshots is None:
            return
        if step != self._ready_step or (is_last and not self._has_taken_last):
            self._ready_step, self._has_taken_last = step, is_last
            snapshots.take_snapshot(step, self._is_snapshot_wanted, is_last)
            self._is_snapshot_wanted = False
        if snapshots.off_reason:
            self.stop_snapshots(snapshots.off_reason)
        self._exit_if_ready_to_stop()

    def stop_snapshots(self, reason: str) -> None:
        """Takes no more snapshots on any rank, even if only this one calls. The last one stays."""
        if self._snapshots and not self._off_reason:
            self._snapshots.turn_off(reason[:_MAX_REASON_CHARS])
            self._set_off_reason(reason)

    def close(self, has_finished: bool) -> None:
        """Ends the session, without waiting. `has_finished` is False after an exception.

        The last snapshot stays in memory, unless a loop may go on to a similar call.
        """
        if self._snapshots:
            self._snapshots.close(has_finished)
        self._release()
        if self._agent:
            self._agent.connection.close()
        self._agent = None

    def _open_snapshots(self, is_last_chance: bool) -> TrainerSnapshots | None:
        agent, profile = self._agent, self._profile
        if self._snapshots or self._off_reason or not (agent and profile):
            return self._snapshots
        workers = int(os.environ.get("WORLD_SIZE", "1"))
        if self._world_size not in (None, workers):
            self._off_reason = f"the trainer uses {self._world_size} of the {workers} workers"
        elif workers > 1 and not dist.is_initialized():
            self._off_reason = "the workers have no process group" if is_last_chance else ""
        elif self._is_session_free():
            parent = Path(profile.snapshot_dir, ResumePoint.from_environment().snapshot_series)
            call = self._call.with_directory(self.versions_root or self.directory)
            try:
                self._snapshots = TrainerSnapshots(call, parent, agent)
                self._hold_session()
            except Exception as error:
                self._off_reason = str(error)
        return self._snapshots

    def _wait_for_directory_check(self, start_step: int) -> None:
        """Waits if the trainer starts from step 0 beside checkpoints that it would overwrite.

        The leader ends such a job unless it has `--fresh`, but a small model could save sooner.
        """
        is_first_call, TrainerSession._has_any_started = not TrainerSession._has_any_started, True
        if start_step or not (is_first_call and self._profile and self.directory):
            return
        has_checkpoints = any(Path(self.directory).glob("checkpoint-*"))
        if has_checkpoints and ResumePoint.from_environment().checkpoint is None:
            time.sleep(_DIRECTORY_CHECK_S)

    def _is_session_free(self) -> bool:
        """A worker has one session with its agent, and the script's own objects have priority."""
        step_barrier.reclaim_session()
        if step_barrier.has_open_session():
            self._set_off_reason(_SCRIPT_HAS_SESSION)
        return not step_barrier.has_open_session()

    def _hold_session(self) -> None:
        if self._profile:
            step_barrier.reclaim_callbacks.add(self._give_session_to_script)
        interrupt.close_callbacks.add(self._release)

    def _give_session_to_script(self) -> None:
        self._release()
        self._set_off_reason(_SCRIPT_HAS_SESSION)

    def _exit_if_ready_to_stop(self) -> None:
        if not (self._is_save_pending or (self._is_snapshot_wanted and self.takes_snapshots)):
            self._reporter.exit_if_stopping()

    def _set_off_reason(self, reason: str) -> None:
        self._off_reason = reason
        self._report_status()

    def _report_status(self) -> None:
        if self._agent:
            reason = self._off_reason[:_MAX_REASON_CHARS]
            status = worker_messages.TrainerAttached(reason, self.directory, self.versions_root)
            self._agent.send(status)

    def _release(self) -> None:
        """Gives up the worker's session. `restartable` never interrupts a function of this name."""
        step_barrier.reclaim_callbacks.discard(self._give_session_to_script)
        interrupt.close_callbacks.discard(self._release)
        if self._snapshots:
            self._snapshots.close()
        self._reporter.close()
        self._snapshots = None
