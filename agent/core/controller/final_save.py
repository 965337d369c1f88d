"""As the leader: holds the job's result back until its newest snapshot is on disk.

Snapshots live in the agents' memory, so they are gone once the agents exit. If the checkpoint
directory does not take the snapshot, a copy goes to the leader's state directory, and the job
waits for an operator. The result then says what was saved where, and what was lost.
"""

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller import unsaved_work
from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import EXIT_FAILED, JobResult, JobState

FINAL_SAVE_TIMEOUT_S = 600.0
# The wait for an operator lasts as long as the unsaved steps took to compute, within these limits.
MIN_OPERATOR_WAIT_S, MAX_OPERATOR_WAIT_S = 600.0, 24 * 3600.0


class FinalSave:
    def __init__(self, ledger: SnapshotPlanner, leading_since: float) -> None:
        self._snapshot_planner = ledger
        self._leading_since = leading_since
        self._ending_since: float | None = None
        self._failing_since: float | None = None
        self._has_announced_wait = False

    def finalize_result(self, draft: Proposal) -> None:
        """Turns `job.ending` into `job.verdict` once there is nothing more to wait for."""
        result = draft.job.pending_result
        if result is None or draft.job.result:
            return
        if self._ending_since is None:
            self._ending_since = draft.now
        is_hurried = any(
            report.skip_final_save for _, _, report in draft.with_reports(draft.present_members)
        )
        if not is_hurried and (self._awaits_save(draft, result) or self._awaits_rescue(draft)):
            return
        result = self._add_unsaved_work(draft, result)
        draft.update_job(result=result, state=result.state, reason=result.reason)

    def _awaits_save(self, draft: Proposal, result: JobResult) -> bool:
        # A worker that is being stopped may still add its shard of a later step.
        expects_snapshot = any(
            report.snapshot_report.is_checksumming
            or (report.snapshot_report.is_open and not report.cannot_run_workers)
            for _, _, report in draft.with_reports(draft.present_members)
        )
        step = unsaved_work.unsaved_snapshot_step(draft, self._snapshot_planner)
        is_saving = step is not None and not self._snapshot_planner.last_save_has_failed
        if not (
            (expects_snapshot or is_saving)
            and draft.wait_for(self._ending_since, FINAL_SAVE_TIMEOUT_S)
        ):
            return False
        what = "the last step" if step is None else f"step {step}"
        draft.update_job(state=JobState.WAITING, reason=f"saving {what}: {result.reason}")
        return True

    def _awaits_rescue(self, draft: Proposal) -> bool:
        ledger = self._snapshot_planner
        step = unsaved_work.unsaved_snapshot_step(draft, ledger)
        if step is None:
            return False
        if self._failing_since is None:
            self._failing_since = draft.now
        copy = unsaved_work.rescued_checkpoint(draft, ledger)
        needs_copy = not (copy or ledger.has_tried_automatic_rescue)
        if needs_copy and draft.wait_for(self._failing_since, FINAL_SAVE_TIMEOUT_S):
            ledger.wants_automatic_rescue = True
            draft.update_job(
                state=JobState.WAITING, reason=f"copying step {step} to the state directory"
            )
            return True
        is_leaving = all(
            report.leave_reason for _, _, report in draft.with_reports(draft.present_members)
        )
        if _is_forced_stop(draft) or (is_leaving and copy):
            return False
        wait_s = self._operator_wait_s(draft)
        if not draft.wait_for(self._failing_since, wait_s):
            return False
        where = f"is only in memory and in {copy.directory}" if copy else "is only in memory"
        reason = (
            f"step {step} {where}: {_save_problem(draft)}. The job waits {wait_s / 60:.0f} minutes for "
            "a fix, for `elasticctl checkpoint --to DIR`, or for `elasticctl stop --force`"
        )
        draft.update_job(state=JobState.WAITING, reason=reason)
        if not self._has_announced_wait:
            self._has_announced_wait = True
            draft.log_event("notice", text=reason)
        return True

    def _operator_wait_s(self, draft: Proposal) -> float:
        unsaved_s = (self._ending_since or draft.now) - (draft.job.saved_at or self._leading_since)
        return min(max(unsaved_s, MIN_OPERATOR_WAIT_S), MAX_OPERATOR_WAIT_S)

    def _add_unsaved_work(self, draft: Proposal, result: JobResult) -> JobResult:
        unsaved = self._snapshot_planner.unsaved_snapshot
        copy = unsaved_work.rescued_checkpoint(draft, self._snapshot_planner) if unsaved else None
        saved_step = copy.step if copy else unsaved_work.last_saved_step(draft)
        result = replace(result, last_step=unsaved_work.last_completed_step(draft))
        # A crash is expected to cost the steps since the last snapshot, but a stop is not.
        last_step = unsaved.step if unsaved else 0
        if result.state is JobState.STOPPED:
            last_step = max(last_step, result.last_step or 0)
        remarks = [result.reason]
        if copy:
            remarks.append(f"step {copy.step} is in {copy.directory}, not in its own directory")
        elif unsaved is None and self._failing_since is not None:
            remarks.append(f"step {saved_step} has since been saved")
        if last_step > saved_step:
            remarks.append(_describe_loss(saved_step + 1, last_step))
            result = replace(result, lost_steps=last_step - saved_step)
        if unsaved_work.unsaved_snapshot_step(draft, self._snapshot_planner) is not None:
            if _save_problem(draft) not in result.reason:
                remarks.append(_save_problem(draft))
            if not _is_forced_stop(draft) and result.state is not JobState.FAILED:
                result = replace(result, state=JobState.FAILED, exit_status=EXIT_FAILED)
        return replace(result, reason="; ".join(remarks))


def _is_forced_stop(draft: Proposal) -> bool:
    command = draft.job.command
    return bool(command and command.name == "stop" and command.force)


def _save_problem(draft: Proposal) -> str:
    return draft.job.save_problem or "the last save did not finish"


def _describe_loss(first: int, last: int) -> str:
    return f"step {last} was lost" if first == last else f"steps {first} to {last} were lost"
