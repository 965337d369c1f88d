"""Copies the job's progress into the cluster state: its start, its restores and its saves."""

from elasticd.agent.core.controller import unsaved_work
from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.messages import NodeReport, WorkerGroupState
from elasticd.agent.core.model import directory_history, replace, restart_budget
from elasticd.agent.core.model.directory_history import DirectoryHistory, RescuedCheckpoint
from elasticd.agent.core.model.job import Job, JobState
from elasticd.agent.core.model.policy import AgentPolicy, ProfilePolicy
from elasticd.agent.core.model.snapshots import RescueResult, SnapshotPlan


def update_progress(
    proposal: Proposal, plan: SnapshotPlan, recovery_timer: RecoveryTimer, policy: AgentPolicy
) -> None:
    """Updates the job's state, steps and history from the nodes' reports and the snapshot plan.

    If the agent scans for an external trainer's saves, they count only once a scan has found them.
    """
    scans_checkpoints = policy.scans_checkpoints
    reports = [node.report for node in proposal.active_nodes()]
    started_count = sum(report.worker_state is not WorkerGroupState.STARTING for report in reports)
    job = proposal.job
    if job.live and job.state is not JobState.RUNNING and started_count == job.node_count:
        proposal.mark_running()
    if scans_checkpoints or any(report.can_resume for report in reports):
        proposal.update_job(history=replace(proposal.job.history, can_resume=True))
    _track_resume(proposal, reports, plan)
    has_other_source = scans_checkpoints or _has_checkpointer(plan)
    _track_external_save(proposal, reports, sets_durable_step=not has_other_source)
    if policy.profile and policy.profile.no_callback_reason:
        _track_callback(proposal, reports, plan, policy.profile)
    if scans_checkpoints:
        _track_saved_snapshot(proposal, plan)
    else:
        _track_checkpointer_save(proposal, plan)
    _track_save_problem(proposal, plan)
    _track_rescue(proposal, plan.rescue_result)
    _update_directory_history(proposal, plan)
    if proposal.job.state is JobState.RUNNING and any(report.has_progressed for report in reports):
        recovery_timer.finish_recovery(proposal)


def _track_resume(proposal: Proposal, reports: list[NodeReport], plan: SnapshotPlan) -> None:
    checkpointer = plan.checkpointer
    if (
        checkpointer
        and checkpointer.generation == proposal.job.generation
        and checkpointer.start_step is not None
        and not checkpointer.is_external  # its steps are those of the trainer's checkpoints
    ):
        directory, start_step = checkpointer.directory, checkpointer.start_step
        budget = restart_budget.enter_stage(proposal.job.budget, directory, start_step)
        proposal.update_job(budget=restart_budget.advance_safe_step(budget, start_step, directory))
    for report in reports:
        step, tier = report.resumed_from, report.restored_from
        if step is not None and proposal.job.resumed_from is None:
            if not proposal.job.budget.directory:
                _advance_safe_step(proposal, step)
            history = replace(proposal.job.history, has_steps=True)
            proposal.update_job(history=history, resumed_from=step, restored_from=tier)
            if tier:
                proposal.log_event({"type": "restored", "step": step, "tier": tier})
            if step < (on_disk := proposal.job.saved_snapshot_step or 0):
                text = (
                    f"training starts at step {step}, and not from the snapshot of step {on_disk}: "
                    "the script or its settings have changed, or a later training call saved it"
                )
                proposal.log_event({"type": "notice", "text": text})


def _track_external_save(
    proposal: Proposal, reports: list[NodeReport], sets_durable_step: bool
) -> None:
    saved_step = max((report.saved_step or 0 for report in reports), default=0)
    if saved_step:
        proposal.update_job(history=replace(proposal.job.history, has_saved=True))
    if sets_durable_step and saved_step > (proposal.job.durable_step or 0):
        _log_checkpoint(proposal, saved_step, directory=None)


def _track_callback(
    proposal: Proposal, reports: list[NodeReport], plan: SnapshotPlan, profile: ProfilePolicy
) -> None:
    """Records whether the trainer has snapshots, and logs each change."""
    job, checkpointer = proposal.job, plan.checkpointer
    reasons = [report.trainer.no_snapshots_reason for report in reports]
    is_attached = any(report.trainer.is_attached for report in reports)
    is_current = checkpointer is not None and checkpointer.generation == job.generation
    if is_attached:
        proposal.update_job(history=replace(job.history, has_callback=True))
    if not job.live:
        return
    if is_current and checkpointer and checkpointer.directory and not checkpointer.is_external:
        reason = ""  # the script has a Checkpointer of its own
    elif is_attached or any(reasons):
        reason = next(filter(None, reasons), "")
    elif job.no_snapshots_reason is None and _has_trained(job):
        reason = profile.no_callback_reason
    else:
        return
    if reason != job.no_snapshots_reason:
        proposal.update_job(no_snapshots_reason=reason)
        proposal.log_event({"type": "snapshots", "on": not reason, "reason": reason or None})


def _has_trained(job: Job) -> bool:
    """Returns whether the script has reported a step, or has saved since the job began."""
    return job.resumed_from is not None or job.budget.progressed


def _track_saved_snapshot(proposal: Proposal, plan: SnapshotPlan) -> None:
    """Follows the snapshots that reach the disk beside an external trainer's checkpoints."""
    checkpointer, step = plan.checkpointer, plan.durable_step
    if not (checkpointer and step) or step == proposal.job.saved_snapshot_step:
        return
    if not unsaved_work.is_in_series(proposal.job, checkpointer.directory):
        return
    unsaved_work.set_saved_steps(proposal, proposal.job.external_checkpoint, step)
    if step != checkpointer.disk_step:
        _advance_safe_step(proposal, step)
        proposal.update_job(saved_at=round(proposal.now, 3))
        proposal.log_event(
            {"type": "checkpoint", "step": step, "directory": checkpointer.directory}
        )


def _has_checkpointer(plan: SnapshotPlan) -> bool:
    """Returns whether the script has restored a `Checkpointer`, which sets the durable step."""
    info = plan.checkpointer
    return bool(info and info.start_step is not None and info.staging_dir)


def _track_checkpointer_save(proposal: Proposal, plan: SnapshotPlan) -> None:
    checkpointer, failure = plan.checkpointer, plan.save_failure
    saved_step = None if failure and failure.is_directory_missing else plan.durable_step
    if checkpointer and _has_checkpointer(plan) and saved_step != proposal.job.durable_step:
        proposal.update_job(durable_step=saved_step)
        # `disk_step` was on disk already when the Checkpointer restored.
        if saved_step and saved_step != checkpointer.disk_step:
            _log_checkpoint(proposal, saved_step, checkpointer.directory)


def _track_save_problem(proposal: Proposal, plan: SnapshotPlan) -> None:
    failure, trainers_own = plan.save_failure, proposal.job.external_checkpoint
    if failure and trainers_own and (trainers_own.step or 0) >= failure.key.step:
        failure = None  # the step is on disk all the same
    problem = failure.reason if failure else None
    if problem != proposal.job.save_problem:
        proposal.update_job(save_problem=problem)
        if failure:
            proposal.log_event(
                {"type": "checkpoint_failed", "step": failure.key.step, "reason": failure.reason}
            )


def _track_rescue(proposal: Proposal, result: RescueResult | None) -> None:
    if result is None or result.request.staging_dir == proposal.job.last_rescue:
        return
    key, directory = result.key, result.request.directory
    proposal.update_job(last_rescue=result.request.staging_dir)
    if key is None:
        proposal.log_event(
            {"type": "rescue_failed", "directory": directory, "reason": result.error}
        )
        return
    proposal.log_event({"type": "rescued", "step": key.step, "directory": directory})
    history = directory_history.find(proposal.job.history.directories, key.directory)
    rescued = RescuedCheckpoint(directory, key.step, result.request.is_automatic)
    _upsert_history(proposal, directory_history.after_rescue(history, rescued))


def _update_directory_history(proposal: Proposal, plan: SnapshotPlan) -> None:
    checkpointer = plan.checkpointer
    if checkpointer is None or not checkpointer.directory or checkpointer.start_step is None:
        return
    history = directory_history.find(proposal.job.history.directories, checkpointer.directory)
    history = directory_history.after_restore(
        history, checkpointer.generation, checkpointer.start_step, checkpointer.disk_step
    )
    if plan.durable_step:
        history = directory_history.after_save(history, plan.durable_step)
    _upsert_history(proposal, history)


def _upsert_history(proposal: Proposal, history: DirectoryHistory) -> None:
    histories = directory_history.upsert(proposal.job.history.directories, history)
    proposal.update_job(history=replace(proposal.job.history, directories=histories))


def _log_checkpoint(proposal: Proposal, step: int, directory: str | None) -> None:
    _advance_safe_step(proposal, step, directory or "")
    proposal.update_job(durable_step=step, saved_at=round(proposal.now, 3))
    proposal.log_event({"type": "checkpoint", "step": step, "directory": directory})


def _advance_safe_step(proposal: Proposal, step: int, directory: str = "") -> None:
    budget = restart_budget.advance_safe_step(proposal.job.budget, step, directory)
    proposal.update_job(budget=budget)
