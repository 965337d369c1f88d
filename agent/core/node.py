"""One agent's decisions. It keeps its workers in line with the committed record, and reports.

A node stops its own workers as soon as one has failed. Everything else, from whose fault that was
to the next generation, is the leader's to say, even in a job of one node that leads itself.
"""

import math
import signal

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, DumpStacks, OpenStorePort, StartWorkers
from elasticd.agent.core.consensus.roles import Consensus
from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.diagnosis.root_cause import signal_name
from elasticd.agent.core.messages import NodeReport, RestartModes, WorkerGroupState
from elasticd.agent.core.model import goodput, replace
from elasticd.agent.core.model.cluster_state import ClusterState, PersistentState
from elasticd.agent.core.model.faults import FaultAction, Finding
from elasticd.agent.core.model.job import EXIT_FAILED, EXIT_STOPPED, JobResult, JobState, StopReason
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.model.snapshots import SnapshotReport
from elasticd.agent.core.model.telemetry import Telemetry
from elasticd.agent.core.shutdown import ShutdownPolicy
from elasticd.agent.core.supervisor import restart_mode
from elasticd.agent.core.supervisor import worker_group as attempts
from elasticd.agent.core.supervisor.node_health import NodeHealth
from elasticd.agent.core.supervisor.progress_monitor import ProgressMonitor
from elasticd.agent.core.supervisor.restart_mode import WarmStartHistory
from elasticd.agent.core.supervisor.step_timer import StepTimer
from elasticd.agent.core.supervisor.worker_group import WorkerGroupStatus

_MAX_DETAIL_CHARS = 8_000


class Node:
    def __init__(
        self,
        policy: AgentPolicy,
        memory: PersistentState,
        now: float,
        goodput: goodput.GoodputStats | None = None,
    ) -> None:
        self.policy = policy
        self.consensus_state = ConsensusState(policy, memory, self._make_telemetry, goodput)
        self.leave_signal: int | None = None
        self.consensus = Consensus(self.consensus_state, now)
        self.worker_group: WorkerGroupStatus | None = None
        self.warm_start_history = WarmStartHistory()
        self.health = NodeHealth(policy.health) if policy.health else None
        self._progress_monitor: ProgressMonitor | None = None
        self._step_timer: StepTimer | None = None
        self._progress_at: float | None = None
        self._requested_stack_dump = self._finished_stack_dump = 0
        self.leave_result: JobResult | None = None  # this node's own end, while the job may go on
        self.result: JobResult | None = None
        self.is_finished = False
        self._run_and_generation = ("", 0)  # the run and generation that the report is about
        self._has_requested_port = False
        self._store_port: int | None = None
        self._is_preloading = False
        self._suspects_warm_start = False
        self._restart_modes = RestartModes()
        self._snapshot_report = SnapshotReport()
        self._can_resume = False
        self._script: events.ScriptRead | None = None
        self._deferred_signal: tuple[int, float] | None = None  # and until when
        self._skip_final_save = False
        self._shutdown = ShutdownPolicy(self.consensus_state, self.consensus, now)
        self._now = now

    @property
    def cluster_state(self) -> ClusterState | None:
        return self.consensus_state.cluster_state

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due."""
        attempt = self.worker_group
        own = attempt.deadline if attempt else None
        look = (
            self._progress_monitor.deadline
            if self._progress_monitor and attempt and not attempt.stop_signal
            else math.inf
        )
        grace = self._deferred_signal[1] if self._deferred_signal else math.inf
        return min(self.consensus.role.next_tick_at, look, grace, math.inf if own is None else own)

    @property
    def has_processes(self) -> bool:
        return self.worker_group is not None and not self.worker_group.is_gone

    @property
    def _is_saving(self) -> bool:
        return bool(self.has_processes and self._step_timer and self._step_timer.is_saving_for_stop)

    def step(self, event: events.Event, now: float) -> list[Action]:
        self._now = now
        if not self.is_finished:
            before = self.consensus_state.committed_state
            if self._progress_monitor:
                self._progress_monitor.reset_if_suspended(now)
            if isinstance(event, events.Tick | events.ClusterEvent):
                self.consensus.handle(event, now)
            if not isinstance(event, events.ClusterEvent):
                self._on_local_event(event)
            # Most messages are beats, which change nothing for this node's own workers.
            if (
                not isinstance(event, events.MessageReceived)
                or before is not self.consensus_state.committed_state
            ):
                self._reconcile_workers()
                self.consensus.update_report(self._make_report(), now)
            self._finish_if_done()
        actions, self.consensus_state.actions = self.consensus_state.actions, []
        return actions

    def _on_local_event(self, event: events.Tick | events.LocalEvent) -> None:
        match event:
            case _ if events.is_progress(event):
                self._progress_at = self._now
            case events.StacksDumped(number):
                self._finished_stack_dump = number
            case events.StorePortOpened(generation, port) if (
                generation == self._run_and_generation[1]
            ):
                self._store_port = port
            case events.ScriptRead(generation) if generation == self._run_and_generation[1]:
                self._script = event
            case events.PreloadChanged(busy):
                self._is_preloading = busy
            case events.LaunchFailed(reason):
                self._leave(JobResult(JobState.FAILED, EXIT_FAILED, reason))
            case events.StopRequested() if self.leave_result or self.result:
                self._skip_final_save = True  # asked again: no more patience
                self._kill_workers()
            case events.StopRequested(number):
                self.leave_signal = number
                self._drain(number, f"stopped by {signal_name(number)}")
            case events.FaultDetected(finding) if self.policy.health:
                self._mark_not_reusable(finding, self.policy.health.action_for(finding))
            case events.SnapshotsChanged(stock):
                self._snapshot_report = stock
                self._can_resume = self._can_resume or stock.is_open
            case _ if events.shows_script_can_resume(event):
                self._can_resume = True
        if self._deferred_signal and self._is_saving:  # that phase has its own deadline
            self._deferred_signal = (
                self._deferred_signal[0],
                self._now + max(1, self.policy.stop_grace_s),
            )
        if self._deferred_signal and self._now >= self._deferred_signal[1]:
            self._deferred_signal = None
            self._kill_workers()
        if self.health:
            was_checking = self.health.is_checking
            self.health.handle_event(event, self._run_and_generation[1], self._now)
            if was_checking and not self.health.is_checking:
                self._attach_health_findings(self.health)
        if self._progress_monitor and self.worker_group and not self.worker_group.stop_signal:
            self.consensus_state.actions += self._progress_monitor.handle_event(event, self._now)
        if self._step_timer:
            account = self.consensus_state.goodput
            self._step_timer.handle_event(
                event, account.highest_past_step if account else None, self._now
            )
        if self.worker_group:
            self._step_worker_group(self.worker_group, event)

    def _mark_not_reusable(self, finding: Finding, remedy: FaultAction) -> None:
        """The leader may hear of it only once the job has halted for something else."""
        for local_rank, worker in enumerate(self.worker_group.workers if self.worker_group else ()):
            is_its = finding.gpu and finding.local_rank == local_rank
            if (
                self.worker_group
                and worker.interrupt_timeout_s
                and is_its
                and remedy >= FaultAction.RESTART
            ):
                self._step_worker_group(
                    self.worker_group, events.WorkerNotReusable(worker.rank, "its GPU had a fault")
                )

    def _attach_health_findings(self, condition: NodeHealth) -> None:
        if self.worker_group and self.worker_group.failure:
            failure = condition.annotate_failure(self.worker_group.failure, self._now)
            self.worker_group = replace(self.worker_group, failure=failure)

    def _step_worker_group(self, before: WorkerGroupStatus, event: events.Event) -> None:
        self.worker_group, actions = attempts.handle_event(before, event, self._now)
        self.consensus_state.actions += actions
        attempt = self.worker_group
        if attempt.failure and not before.failure:
            if not attempt.failure.lost_peer:
                under_way = attempt.is_under_way(self._now, self._reports_steps())
                if self._restart_modes.kept and not under_way:  # it may be the short cut's doing
                    self._suspects_warm_start = bool(attempt.failure.signature)
                else:
                    self.warm_start_history = restart_mode.record_start_failure(
                        self.warm_start_history, attempt.failure, attempt.is_warm, under_way
                    )
                    self._suspects_warm_start = self.warm_start_history.should_retry_cold
            if self.health:
                self.consensus_state.actions += self.health.start_health_check()
            self._stop_workers(signal.SIGTERM, self.policy.restart_grace_s)
        elif attempt.is_done:
            self._stop_workers(
                signal.SIGTERM, self.policy.restart_grace_s
            )  # whatever they left running
        if attempt.is_stuck and not before.is_stuck:
            # New workers would only fight the stuck ones for their GPUs.
            ranks = ", ".join(str(worker.rank) for worker in attempt.workers if not worker.is_gone)
            reason = (
                f"processes of rank {ranks} survived SIGKILL for {attempts.KILL_TIMEOUT_S:.0f} s: "
                f"look for a stuck driver or file system on {self.policy.me.name}"
            )
            self.leave_result = JobResult(JobState.FAILED, EXIT_FAILED, reason)

    def _reconcile_workers(self) -> None:
        record = self.cluster_state
        if record is None:
            return
        job, member = record.job, record.find_member(self.policy.me)
        is_mine = bool(member and member.active)
        is_new = self._run_and_generation != (job.run_id, job.generation)
        if self.health and (member is None or member.quarantine):
            self.health.invalidate_self_test()
            self._store_port, self._has_requested_port = None, False
        if member and member.drain_reason and not self.leave_result:
            self._drain(signal.SIGTERM, member.drain_reason)
        is_next = (job.run_id, job.generation - 1) == self._run_and_generation and job.live
        if is_mine and is_next and self._store_port is not None:
            if (
                self.worker_group and self.worker_group.kept_ranks
            ):  # only this record may have named the culprit
                self._stop_workers(signal.SIGTERM, self.policy.restart_grace_s)
        elif is_new or not is_mine:
            # The job has gone on without these workers. They must not get to save anything.
            self._kill_workers()
        elif not job.live and job.stop_reason is StopReason.HANG:
            self._kill_workers(may_keep=True)
        elif not job.live:
            is_planned = job.stop_reason is StopReason.PLANNED
            grace_s = self.policy.stop_grace_s if is_planned else self.policy.restart_grace_s
            self._stop_workers(
                self._deferred_signal[0] if self._deferred_signal else signal.SIGTERM, grace_s
            )
        elif job.stack_dump_number != self._requested_stack_dump:
            self._requested_stack_dump = job.stack_dump_number
            self.consensus_state.actions.append(DumpStacks(job.stack_dump_number))
        elif self.has_processes and self.consensus.may_have_rival_group(self._now):
            self._stop_workers(signal.SIGTERM, self.policy.restart_grace_s)
        if (
            self.has_processes
            or self.leave_result
            or self.result
            or job.result
            or job.pending_result
        ):
            return
        if is_new:
            self._restart_modes = restart_mode.restart_modes(self.worker_group)
            self._run_and_generation, self._store_port, self._has_requested_port = (
                (job.run_id, job.generation),
                None,
                False,
            )
            (
                self.worker_group,
                self._progress_monitor,
                self._step_timer,
                self._suspects_warm_start,
            ) = None, None, None, False
            self._requested_stack_dump = job.stack_dump_number
            if member and member.node_rank is not None and is_mine and job.live:
                self._start_workers(record, member.node_rank)
                return
        if self.health and member and not member.quarantine:
            self.consensus_state.actions += self.health.start_self_test()
        if not self._has_requested_port and (
            self.health is None or self.health.has_passed_self_test
        ):
            self._has_requested_port = True
            self.consensus_state.actions.append(OpenStorePort(job.generation))

    def _start_workers(self, record: ClusterState, seat: int) -> None:
        job, ranks = record.job, record.settings.ranks_of_node(seat)
        self.worker_group = attempts.initial_status(job.generation, ranks, self._now)
        self._step_timer = StepTimer(ranks[0], goodput.launch_category(job), self._now)
        if self.policy.health:
            self._progress_monitor = ProgressMonitor(self.policy.health, ranks, self._now)
        place = (
            seat,
            job.node_count,
            job.store_address,
            self.warm_start_history.cold_reason,
            job.external_checkpoint,
            self._restart_modes.kept,
        )
        self.consensus_state.actions.append(
            StartWorkers(
                job.run_id,
                job.generation,
                job.restarts,
                *place,
                bool(self.policy.health and self.policy.health.stragglers != "off"),
            )
        )
        self.warm_start_history = replace(self.warm_start_history, should_retry_cold=False)

    def _make_report(self) -> NodeReport:
        attempt, leaving = self.worker_group, self.leave_result
        report = NodeReport(
            generation=self._run_and_generation[1],
            store_port=self._store_port,
            is_preloading=self._is_preloading,
            leave_reason=leaving.reason if leaving else None,
            skip_final_save=self._skip_final_save,
            cannot_run_workers=leaving is not None and leaving.state is JobState.FAILED,
            quarantine=self.consensus_state.quarantine,
            reported_findings=self.health.reported_findings if self.health else (),
            stack_dump_number=self._finished_stack_dump,
            can_resume=self._can_resume,
            snapshot_report=self._snapshot_report,
        )
        if attempt is None:
            return report
        if self._script and self._script.generation == attempt.generation:
            report = replace(report, script_digest=self._script.digest)
        phase, failure = attempt.state, attempt.failure
        if failure and self.health and self.health.is_checking:
            phase, failure = (
                WorkerGroupState.RUNNING if failure.lost_peer else WorkerGroupState.FAILING,
                None,
            )
        return replace(
            report,
            worker_state=phase,
            failure=failure and replace(failure, detail=failure.detail[-_MAX_DETAIL_CHARS:]),
            suspects_warm_start=self._suspects_warm_start,
            cold_reason=attempt.cold_reason,
            restart_modes=self._restart_modes,
            has_progressed=attempt.has_stepped
            or (attempt.has_communicated and not self._reports_steps()),
            resumed_from=attempt.resumed_from,
            restored_from=attempt.restored_from,
            saved_step=attempt.saved_step,
            is_saving=self._is_saving,
            has_processes=not attempt.is_gone,
        )

    def _make_telemetry(self, now: float) -> Telemetry:
        return Telemetry(
            since_progress_s=None if self._progress_at is None else now - self._progress_at,
            step=self.worker_group.step if self.worker_group else None,
            stalled_ranks=self._progress_monitor.stalled_ranks(now)
            if self._progress_monitor
            else (),
            busy_shares=self._progress_monitor.busy_shares() if self._progress_monitor else (),
            active_findings=self.health.active_findings if self.health else (),
            time_breakdown=self._step_timer.time_breakdown(now) if self._step_timer else None,
        )

    def _finish_if_done(self) -> None:
        is_working = self.has_processes and not (self.worker_group and self.worker_group.is_stuck)
        if is_working:
            self._shutdown.idle_since = self._now
        self.result = self.result or self._shutdown.decide_result(
            self.leave_result, self._run_and_generation[1], self._now
        )
        if (self.result and is_working) or (self.worker_group and self.worker_group.kept_ranks):
            self._stop_workers(
                signal.SIGTERM, self.policy.restart_grace_s
            )  # any that is no longer wanted
        if self.result and (
            not self.has_processes or (self.worker_group and self.worker_group.is_stuck)
        ):
            self.is_finished = self._shutdown.try_exit(
                self.result, self._run_and_generation[1], self._now
            )

    def _drain(self, number: int, reason: str) -> None:
        """Workers that have steps to save get the signal once they have agreed on the last."""
        self.leave_result = JobResult(JobState.STOPPED, EXIT_STOPPED, reason)
        # Another node may have completed a step that this node's ranks have yet to report.
        attempt = self.worker_group
        if (
            self._snapshot_report.is_open
            and attempt
            and (attempt.has_stepped or attempt.resumed_from is not None)
        ):
            self._deferred_signal = (number, self._now + self.policy.stop_grace_s)
        else:
            self._stop_workers(number, self.policy.stop_grace_s)

    def _leave(self, verdict: JobResult) -> None:
        self.leave_result = self.leave_result or verdict
        self._stop_workers(signal.SIGTERM, self.policy.restart_grace_s)

    def _stop_workers(self, number: int, grace_s: float, may_keep: bool = True) -> None:
        if attempt := self.worker_group:
            stays = may_keep and not (self.leave_result or self.result)
            job = self.cluster_state.job if self.cluster_state and stays else None
            under_way = attempt.is_under_way(self._now, self._reports_steps())
            reasons = restart_mode.replacement_reasons(attempt, job, under_way)
            self.worker_group, actions = attempts.stop_workers(
                attempt, number, grace_s, self._now, reasons
            )
            self.consensus_state.actions += actions

    def _kill_workers(self, may_keep: bool = False) -> None:
        if self.has_processes or (
            self.worker_group and self.worker_group.kept_ranks and not may_keep
        ):
            self._stop_workers(signal.SIGKILL, attempts.KILL_TIMEOUT_S, may_keep)

    def _reports_steps(self) -> bool:
        resumed = self.worker_group is not None and self.worker_group.resumed_from is not None
        return resumed or bool(self.cluster_state and self.cluster_state.job.history.has_steps)
