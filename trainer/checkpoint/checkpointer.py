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

from elasticd.agent.guest import wire
from elasticd.agent.snapshots import messages
from elasticd.trainer.checkpoint import exits, helper, shelf
from elasticd.trainer.checkpoint.capture import Capturer
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.desk import connect
from elasticd.trainer.checkpoint.directory import STORAGE_S, Directory
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.group import Group, Member
from elasticd.trainer.checkpoint.omissions import OmissionCheck
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.restorer import Restored, Restorer
from elasticd.trainer.checkpoint.saver import ThreadSaver
from elasticd.trainer.checkpoint.snapshotter import Snapshotter
from elasticd.trainer.checkpoint.stateful import State
from elasticd.trainer.phases import phase
from elasticd.trainer.restart import unwinding

log = logging.getLogger("elasticd")

_open: list["Checkpointer"] = []  # in this process, the oldest first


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
        self._state = State(state)
        _close_those_using(self.directory)
        self._checkpoint_every = checkpoint_every
        self._keep = keep
        self._check_finite = check_finite
        period_s = checkpoint_seconds or (None if checkpoint_every else 0)  # 0 is automatic
        self._copier = Copier(self._state.optimizers.values(), overlap_copy)
        self._ranks = ranks = Ranks()
        self._request = messages.Open(
            str(self.directory), ranks.rank, ranks.size, keep, helper.args()
        )
        self._link, self._desk = connect(self._request, self._copier)
        self._origin = (self._link.run, self._link.generation) if self._link else ("alone", 0)
        self._directory = Directory(self.directory, self._origin, ranks, self._desk, period_s)
        capturer = self._make_capturer(self._state)
        self._saver = (
            Snapshotter(capturer, self._copier, self._desk, snapshot_every)
            if self._desk
            else ThreadSaver(capturer, self._copier, ranks, keep, period_s)
        )
        self._member = Member(self.directory, self._state)
        self._group = Group(self._member)  # of this one and its secondaries
        self._primary = _open[0] if _open else None
        if self._primary:
            self._primary._group.add(self._member)
        self._omissions = OmissionCheck()
        self._restored: Restored | None = None
        self._is_due = False  # a checkpoint is, at the next step that the saver gets
        self._stalled_s = 0.0
        self._why_closed = "this Checkpointer is closed"
        self._thread = threading.current_thread()  # the last one that used it
        self._earlier_exception = sys.exc_info()[1]  # the whole run may be in an `except` block
        self._may_be_in_mid_step = False
        _exit_hook.watch_script()
        _open.append(self)
        if self._link:
            unwinding.still_open.add(self._release)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error, saves=exits.is_clean(error))

    def close(self) -> None:
        """Saves the last step and waits for it, as the end of a `with` block does."""
        error = sys.exc_info()[1]
        error = None if error is self._earlier_exception else error
        saves = exits.is_deliberate(error)
        if not saves and isinstance(error, Exception) and not self._member.is_closed:
            log.warning(
                "close() does not save the live state while a %s is being handled, since it may be "
                "that of half a step. To save it, call close() after the `except` block",
                type(error).__name__,
            )
        self._close(error, saves)

    @phase("restoring a checkpoint", STORAGE_S)
    def restore(self) -> int:
        """Loads the newest good state, and returns its step: 0 if there never was one."""
        self._check_open()
        self._saver.wait()
        for value in self._state.objects.values():  # half a step may have left gradients
            if isinstance(value, Module):
                value.zero_grad()
        if (desk := self._desk) and self._member.start is not None:
            self._ranks.on_each(lambda: desk.reopen(self._request))
        self._member.start = None
        primary = self._open_primary()
        if primary and not primary._member.has_stepped:
            step = self._restore_with(primary)
        else:
            self._restored = self._directory.restore(self._state)
            step = self._restored.step if self._restored else 0
        self._begin(step)
        return step

    def step_done(self, step: int) -> None:
        """Reports that `step` steps are done, and takes a snapshot if it is time.

        At a planned stop it does not return: the worker is signalled, or exits with status 75.
        """
        unwinding.check()
        step = operator.index(step)  # numpy's and torch's integers would not go into JSON
        self._check_open()
        self._thread = threading.current_thread()
        if self._member.start is None:
            self._directory.take_over_unused()
            self._begin(0)
        last = self._member.step
        if step <= last:
            raise ValueError(f"step_done({step}) after step {last}: pass the steps done so far")
        self._omissions.finish(one._state for one in _open)
        if (
            self._checkpoint_every
            and step // self._checkpoint_every > last // self._checkpoint_every
        ):
            self._is_due = True
        primary = self._open_primary()
        if primary and primary._group.would_outrun_primary(self._member):
            self._refuse_to_outrun(primary)
        is_awaited = primary is not None and not primary._group.is_step_complete
        if primary:
            primary._group.report(self._member, step)
        self._group.report(self._member, step)
        if self._link and not primary:
            self._link.offer(wire.Stepped(step, self._stalled_s))
        self._pass_step_to_saver()
        if primary and is_awaited:
            primary._pass_step_to_saver()

    def _pass_step_to_saver(self) -> None:
        if not self._group.is_step_complete:  # the last secondary to report it calls this again
            return
        began = time.monotonic()
        if state := self._group.changed_state():
            self._saver.use(self._make_capturer(state))
        is_due, self._is_due = self._is_due, False
        self._saver.step_done(self._member.step, is_due)
        self._stalled_s += time.monotonic() - began

    def _refuse_to_outrun(self, primary: "Checkpointer") -> NoReturn:
        """Snapshots and planned stops follow the primary's steps, so these steps would be lost."""
        primary.close()
        raise CheckpointError(
            f"the Checkpointer of {primary.directory} was opened first, but that of "
            f"{self.directory} reports more steps. Close the first before this one trains, or open "
            "this one first. To read a model's weights, use elasticd.trainer.load()"
        )

    def _restore_with(self, primary: "Checkpointer") -> int:
        """Restores this secondary to the moment that the primary has resumed from."""
        if primary._member.start is None:
            primary.restore()
        restorer = Restorer(primary._group.state_of(self._member), self._ranks, primary._desk)
        if primary._restored and restorer.restore_from(primary._restored):
            primary._report_resume()  # again, since that makes the agent release the snapshot
            self._directory.take_over()
            return self._member.step
        restored = self._directory.restore(self._state, preferred_step=primary._member.start)
        step = restored.step if restored else 0
        self._member.resumed_apart = step != primary._member.start
        return step

    def _begin(self, step: int) -> None:
        member = self._member
        member.start, member.step, member.has_stepped = step, step, False
        member.watch.reset()
        is_on_disk = step == 0 or step in self._directory.steps
        self._saver.begin(step, self._directory.staging, is_on_disk)
        self._directory.begin(step)
        if not self._open_primary():
            self._report_resume()

    def _report_resume(self) -> None:
        if self._link:
            tier = self._restored.tier if self._restored else None
            self._link.tell(wire.Resumed(self._member.step, tier))

    def _close(self, error: BaseException | None, saves: bool) -> None:
        try:
            # A script may answer the agent's SIGTERM with sys.exit(0), at any point of a step.
            if saves and not any(one._desk and one._desk.orders.is_dismissed for one in _open):
                self._save_last_step()
        except CheckpointError as failure:
            error = failure
            raise
        finally:
            if isinstance(error, CheckpointError) and self._link:
                self._link.tell(wire.GaveUp(str(error), 1))
            self._release()

    @phase("saving the last step", STORAGE_S)
    def _save_last_step(self) -> None:
        if self._member.is_closed or self._member.start is None:
            return
        unwinding.check()
        step, ranks = self._member.step, self._ranks
        if state := self._group.changed_state():
            self._saver.use(self._make_capturer(state))
        is_ahead = any(ranks.gather(self._may_be_in_mid_step or self._group.has_unreported_step()))
        errors = ranks.gather(self._save_after(step) if is_ahead else self._saver.finish(step))
        # The staging folder stays while an agent or another rank may still write in it.
        agent_is_done = not (any(errors) or is_ahead)
        ranks_are_done = ranks.can_talk or ranks.size == 1
        is_over = agent_is_done if self._desk else ranks_are_done
        if ranks.rank == 0 and is_over:
            self._directory.remove_staging()
        if any(errors):
            raise CheckpointError(f"step {step} was not saved: {next(filter(None, errors))}")

    def _save_after(self, step: int) -> str:
        """Saves a state that is ahead of its step where no restore will take it for that step."""
        self._saver.wait()
        saver = ThreadSaver(
            self._make_capturer(self._state), self._copier, self._ranks, self._keep, None
        )
        try:
            error = saver.save_after(step, self._directory.staging)
        finally:
            saver.close()
        if self._ranks.rank == 0 and not error:
            log.warning(
                "the state may have changed since step_done(%d), so it is saved as %s. load() "
                "reads that, but restore() does not: call step_done before leaving the loop, and "
                "close the Checkpointer before sys.exit",
                step,
                shelf.after_step_folder(self.directory, step),
            )
        return error

    def _make_capturer(self, state: State) -> Capturer:
        return Capturer(state, self._ranks, self._origin, self._check_finite)

    def _open_primary(self) -> "Checkpointer | None":
        return self._primary if self._primary and not self._primary._member.is_closed else None

    def _check_open(self) -> None:
        if self._member.is_closed:
            raise CheckpointError(self._why_closed)

    def _release(self) -> None:
        if self._member.is_closed:
            return
        self._member.is_closed = True
        if self in _open:
            _open.remove(self)
        unwinding.still_open.discard(self._release)
        self._member.watch.close()
        self._omissions.close()
        self._directory.close()
        self._copier.close()
        self._saver.close()
        self._ranks.close()
        if self._link:
            self._link.connection.close()


def _close_those_using(directory: Path) -> None:
    """An earlier one may have been abandoned, as in a notebook. If not, its next call says why."""
    for other in [one for one in _open if one.directory == directory]:
        other._why_closed = (
            f"another Checkpointer in this process has opened {directory}: give each a directory "
            "of its own, or put all objects into one"
        )
        other._release()


def _close_at_exit() -> bool:
    """Returns whether all that were open have saved their last step."""
    are_saved = True
    for checkpointer in reversed(list(_open)):
        thread = checkpointer._thread
        if thread is not threading.current_thread() and thread.is_alive():
            continue  # it is still training
        # A worker of elasticd knows its exit status. Any other process may have failed alone.
        if checkpointer._link is None:
            checkpointer._ranks.close()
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


_exit_hook = exits.ExitHook(_close_at_exit)
os.register_at_fork(after_in_child=_open.clear)  # a data loader's process must not save
