"""`Checkpointer`: what a training loop calls."""

import logging
import operator
import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.nn import Module

from elasticd.agent.runtime.ipc import snapshot_messages, worker_messages
from elasticd.trainer.checkpoint import exit_hook
from elasticd.trainer.checkpoint.checkpointer_group import (
    CheckpointerGroup,
    CheckpointerGroupMember,
)
from elasticd.trainer.checkpoint.directory import STORAGE_TIMEOUT_S, CheckpointDirectory
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load.loader import CheckpointLoader, RestoreResult
from elasticd.trainer.checkpoint.save.agent_saver import AgentSaver
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.save.thread_saver import ThreadSaver
from elasticd.trainer.checkpoint.snapshot_client import open_session
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.checkpoint.state.omissions import OmissionCheck
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.storage import paths, writer_process
from elasticd.trainer.client import interrupt
from elasticd.trainer.client.phases import phase
from elasticd.trainer.collectives import Collectives

log = logging.getLogger("elasticd")

_open_checkpointers: list["Checkpointer"] = []  # in this process, the oldest first


class Checkpointer:
    """Saves `state` in the background and restores it, at any world size.

        with Checkpointer("runs/a", {"model": model, "optimizer": optimizer}) as checkpointer:
            for step in range(checkpointer.restore(), 1000):
                train_one_step()
                checkpointer.step_done(step + 1)

    Every rank makes the same calls, once the process group exists. The values of `state` are
    modules, optimizers, anything with `state_dict` and `load_state_dict`, or dicts of plain values.

    Under elasticd, a snapshot goes to memory every `snapshot_every` steps, or else as often as 2%
    of the time allows. A checkpoint goes to disk every `checkpoint_every` steps and every
    `checkpoint_seconds`, or else at an automatic interval, and at any clean exit. The newest `keep`
    stay. With `check_finite`, weights that are not finite end the job. `overlap_copy` lets a GPU
    copy the weights until the next optimizer step, which is wrong if other code changes them.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        snapshot_every: int | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float | None = None,
        keep: int = 3,
        check_finite: bool = True,
        overlap_copy: bool = False,
    ) -> None:
        _check_counts(snapshot_every=snapshot_every, checkpoint_every=checkpoint_every, keep=keep)
        if checkpoint_seconds is not None and not checkpoint_seconds > 0:
            raise ValueError(f"checkpoint_seconds must be above 0, not {checkpoint_seconds!r}")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CheckpointError("call init_process_group before making a Checkpointer")
        self.directory = Path(directory).absolute()
        self._state = StatefulObjects(state)
        _close_others_using(self.directory)
        self._checkpoint_every = checkpoint_every
        self._keep = keep
        self._check_finite = check_finite
        period_s = checkpoint_seconds or (None if checkpoint_every else 0)  # 0 is automatic
        self._stager = Stager(self._state.optimizers.values(), overlap_copy)
        self._collectives = ranks = Collectives([CheckpointError])
        self._open_request = snapshot_messages.OpenSession(
            str(self.directory), ranks.rank, ranks.world_size, keep, writer_process.command_args()
        )
        self._agent, self._snapshot_client = open_session(self._open_request, self._stager)
        self._run_and_generation = (
            (self._agent.run_id, self._agent.generation) if self._agent else ("alone", 0)
        )
        self._directory = CheckpointDirectory(
            self.directory, self._run_and_generation, ranks, self._snapshot_client, period_s
        )
        capturer = self._make_planner(self._state)
        self._saver = (
            AgentSaver(capturer, self._stager, self._snapshot_client, snapshot_every)
            if self._snapshot_client
            else ThreadSaver(capturer, self._stager, ranks, keep, period_s)
        )
        self._member = CheckpointerGroupMember(self.directory, self._state)
        self._group = CheckpointerGroup(self._member)  # of this one and its secondaries
        self._primary = _open_checkpointers[0] if _open_checkpointers else None
        if self._primary:
            self._primary._group.add(self._member)
        self._omission_check = OmissionCheck()
        self._restored: RestoreResult | None = None
        self._is_checkpoint_due = False  # a checkpoint is, at the next step that the saver gets
        self._stalled_s = 0.0
        self._closed_reason = "this Checkpointer is closed"
        self._last_thread = threading.current_thread()  # the last one that used it
        self._earlier_exception = sys.exc_info()[1]  # the whole run may be in an `except` block
        self._may_be_in_mid_step = False
        _exit_hook.record_main_frame()
        _open_checkpointers.append(self)
        if self._agent:
            interrupt.close_callbacks.add(self._release)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error, saves=exit_hook.is_clean_exit(error))

    def close(self) -> None:
        """Saves the last step and waits for it, as the end of a `with` block does."""
        error = sys.exc_info()[1]
        error = None if error is self._earlier_exception else error
        saves = exit_hook.should_save_on_close(error)
        if not saves and isinstance(error, Exception) and not self._member.is_closed:
            log.warning(
                "close() does not save the live state while a %s is being handled, since it may be "
                "that of half a step. To save it, call close() after the `except` block",
                type(error).__name__,
            )
        self._close(error, saves)

    @phase("restoring a checkpoint", STORAGE_TIMEOUT_S)
    def restore(self) -> int:
        """Loads the newest good state, and returns its step: 0 if there never was one."""
        self._check_open()
        self._saver.wait()
        for value in self._state.objects.values():  # half a step may have left gradients
            if isinstance(value, Module):
                value.zero_grad()
        if (desk := self._snapshot_client) and self._member.start_step is not None:
            self._collectives.run_on_all(lambda: desk.reopen(self._open_request))
        self._member.start_step = None
        primary = self._primary_if_open()
        if primary and not primary._member.has_stepped:
            step = self._restore_from_primary(primary)
        else:
            self._restored = self._directory.restore(self._state)
            step = self._restored.step if self._restored else 0
        self._start_at(step)
        return step

    def step_done(self, step: int) -> None:
        """Reports that `step` steps are done, and takes a snapshot if it is time.

        At a planned stop it does not return: the worker is signalled, or exits with status 75.
        """
        interrupt.raise_if_requested()
        step = operator.index(step)  # numpy's and torch's integers would not go into JSON
        self._check_open()
        self._last_thread = threading.current_thread()
        if self._member.start_step is None:
            self._directory.take_over_unused()
            self._start_at(0)
        last = self._member.step
        if step <= last:
            raise ValueError(f"step_done({step}) after step {last}: pass the steps done so far")
        self._omission_check.check_once(one._state for one in _open_checkpointers)
        if (
            self._checkpoint_every
            and step // self._checkpoint_every > last // self._checkpoint_every
        ):
            self._is_checkpoint_due = True
        primary = self._primary_if_open()
        if primary and primary._group.is_ahead_of_primary(self._member):
            self._raise_ahead_of_primary(primary)
        is_awaited = primary is not None and not primary._group.is_step_complete
        if primary:
            primary._group.report_step(self._member, step)
        self._group.report_step(self._member, step)
        if self._agent and not primary:
            self._agent.try_send(worker_messages.StepCompleted(step, self._stalled_s))
        self._pass_step_to_saver()
        if primary and is_awaited:
            primary._pass_step_to_saver()

    def _pass_step_to_saver(self) -> None:
        if not self._group.is_step_complete:  # the last secondary to report it calls this again
            return
        began = time.monotonic()
        if state := self._group.state_if_changed():
            self._saver.set_planner(self._make_planner(state))
        is_due, self._is_checkpoint_due = self._is_checkpoint_due, False
        self._saver.step_done(self._member.step, is_due)
        self._stalled_s += time.monotonic() - began

    def _raise_ahead_of_primary(self, primary: "Checkpointer") -> NoReturn:
        """Snapshots and planned stops follow the primary's steps, so these steps would be lost."""
        primary.close()
        raise CheckpointError(
            f"the Checkpointer of {primary.directory} was opened first, but that of "
            f"{self.directory} reports more steps. Close the first before this one trains, or open "
            "this one first. To read a model's weights, use elasticd.trainer.load()"
        )

    def _restore_from_primary(self, primary: "Checkpointer") -> int:
        """Restores this secondary to the moment that the primary has resumed from."""
        if primary._member.start_step is None:
            primary.restore()
        restorer = CheckpointLoader(
            primary._group.prefixed_state(self._member), self._collectives, primary._snapshot_client
        )
        if primary._restored and restorer.restore_from(primary._restored):
            primary._report_resume()  # again, since that makes the agent release the snapshot
            self._directory.take_over()
            return self._member.step
        restored = self._directory.restore(self._state, preferred_step=primary._member.start_step)
        step = restored.step if restored else 0
        self._member.resumed_separately = step != primary._member.start_step
        return step

    def _start_at(self, step: int) -> None:
        member = self._member
        member.start_step, member.step, member.has_stepped = step, step, False
        member.step_tracker.reset()
        is_on_disk = step == 0 or step in self._directory.steps_on_disk
        self._saver.start_at(step, self._directory.staging_dir, is_on_disk)
        self._directory.start_at(step)
        if not self._primary_if_open():
            self._report_resume()

    def _report_resume(self) -> None:
        if self._agent:
            tier = self._restored.tier if self._restored else None
            self._agent.send(worker_messages.TrainingResumed(self._member.step, tier))

    def _close(self, error: BaseException | None, saves: bool) -> None:
        try:
            # A script may answer the agent's SIGTERM with sys.exit(0), at any point of a step.
            if saves and not any(
                one._snapshot_client and one._snapshot_client.plan.should_exit
                for one in _open_checkpointers
            ):
                self._save_last_step()
        except CheckpointError as failure:
            error = failure
            raise
        finally:
            if isinstance(error, CheckpointError) and self._agent:
                self._agent.send(worker_messages.GiveUpRequest(str(error), 1))
            self._release()

    @phase("saving the last step", STORAGE_TIMEOUT_S)
    def _save_last_step(self) -> None:
        if self._member.is_closed or self._member.start_step is None:
            return
        interrupt.raise_if_requested()
        step, ranks = self._member.step, self._collectives
        if state := self._group.state_if_changed():
            self._saver.set_planner(self._make_planner(state))
        is_ahead = any(
            ranks.all_gather(self._may_be_in_mid_step or self._group.has_unreported_step())
        )
        errors = ranks.all_gather(
            self._save_after_step(step) if is_ahead else self._saver.finish(step)
        )
        # The staging folder stays while an agent or another rank may still write in it.
        agent_is_done = not (any(errors) or is_ahead)
        ranks_are_done = ranks.is_connected or ranks.world_size == 1
        is_over = agent_is_done if self._snapshot_client else ranks_are_done
        if ranks.rank == 0 and is_over:
            self._directory.remove_staging_dir()
        if any(errors):
            raise CheckpointError(f"step {step} was not saved: {next(filter(None, errors))}")

    def _save_after_step(self, step: int) -> str:
        """Saves a state that is ahead of its step where no restore will take it for that step."""
        self._saver.wait()
        saver = ThreadSaver(
            self._make_planner(self._state), self._stager, self._collectives, self._keep, None
        )
        try:
            error = saver.save_after_step(step, self._directory.staging_dir)
        finally:
            saver.close()
        if self._collectives.rank == 0 and not error:
            log.warning(
                "the state may have changed since step_done(%d), so it is saved as %s. load() "
                "reads that, but restore() does not: call step_done before leaving the loop, and "
                "close the Checkpointer before sys.exit",
                step,
                paths.after_step_dir(self.directory, step),
            )
        return error

    def _make_planner(self, state: StatefulObjects) -> SavePlanner:
        return SavePlanner(state, self._collectives, self._run_and_generation, self._check_finite)

    def _primary_if_open(self) -> "Checkpointer | None":
        return self._primary if self._primary and not self._primary._member.is_closed else None

    def _check_open(self) -> None:
        if self._member.is_closed:
            raise CheckpointError(self._closed_reason)

    def _release(self) -> None:
        if self._member.is_closed:
            return
        self._member.is_closed = True
        if self in _open_checkpointers:
            _open_checkpointers.remove(self)
        interrupt.close_callbacks.discard(self._release)
        self._member.step_tracker.close()
        self._omission_check.close()
        self._directory.close()
        self._stager.close()
        self._saver.close()
        self._collectives.close()
        if self._agent:
            self._agent.connection.close()


def _close_others_using(directory: Path) -> None:
    """An earlier one may have been abandoned, as in a notebook. If not, its next call says why."""
    for other in [one for one in _open_checkpointers if one.directory == directory]:
        other._closed_reason = (
            f"another Checkpointer in this process has opened {directory}: give each a directory "
            "of its own, or put all objects into one"
        )
        other._release()


def _close_at_exit() -> bool:
    """Returns whether all that were open have saved their last step."""
    are_saved = True
    for checkpointer in reversed(list(_open_checkpointers)):
        thread = checkpointer._last_thread
        if thread is not threading.current_thread() and thread.is_alive():
            continue  # it is still training
        # A worker of elasticd knows its exit status. Any other process may have failed alone.
        if checkpointer._agent is None:
            checkpointer._collectives.close()
            checkpointer._may_be_in_mid_step = not _exit_hook.has_script_returned
        try:
            checkpointer.close()
        except CheckpointError as error:
            log.error("%s", error)
            are_saved = False
    return are_saved


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")


_exit_hook = exit_hook.ExitHook(_close_at_exit)
os.register_at_fork(
    after_in_child=_open_checkpointers.clear
)  # a data loader's process must not save
