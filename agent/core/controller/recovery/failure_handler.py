"""The leader turns the symptoms on all nodes into one incident with one root cause."""

import math

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller.proposal import Incident, Proposal
from elasticd.agent.core.controller.recovery import quarantine_rules
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.diagnosis import hangs
from elasticd.agent.core.diagnosis.root_cause import ROOT_CAUSE_TIMEOUT_S, describe_early_exit
from elasticd.agent.core.diagnosis.stragglers import Straggler, find_stragglers
from elasticd.agent.core.messages import NodeReport, WorkerFailure, WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model import restart_budget as budgets
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.faults import (
    SLOWDOWN_KINDS,
    FaultAction,
    FaultDomain,
    Finding,
    HealthPolicy,
    Quarantine,
    ReportedFinding,
)
from elasticd.agent.core.model.goodput import START_UP_S
from elasticd.agent.core.model.job import EXIT_FAILED, JobResult, JobState, StopReason

# When a node dies or is told to stop, its workers may get the signal just before its agent does.
SIGNAL_RACE_S = 0.05
STACK_DUMP_TIMEOUT_S = 3.0
_SUSPECT_AFTER_S = 10.0
_STRAGGLER_REPORT_INTERVAL_S = 3600.0
_HARDWARE_DOMAINS = (FaultDomain.GPU, FaultDomain.NODE, FaultDomain.NETWORK)
_HARDWARE_FAULT_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL")
_CAUSE_BY_DOMAIN = {FaultDomain.GPU: "gpu_fault", FaultDomain.NODE: "node_fault"}


def not_restarted_result(cause: str) -> JobResult:
    return JobResult(
        JobState.FAILED, EXIT_FAILED, f"{cause}; not restarted: {budgets.CANNOT_RESUME_MESSAGE}"
    )


class FailureHandler:
    def __init__(
        self, policy: HealthPolicy, timeline: RecoveryTimer, ledger: SnapshotPlanner
    ) -> None:
        self._snapshot_planner = ledger
        self._policy = policy
        self._recovery_timer = timeline
        self._hang_diagnosis: hangs.HangDiagnosis | None = None
        self._has_warned = False
        self._stacks_requested_at: float | None = None
        self._stragglers_checked_at = -math.inf
        self._straggler_reported_at: dict[
            tuple[str, int], float
        ] = {}  # stragglers, by node and rank

    def handle_findings(self, draft: Proposal) -> None:
        for member, _, report in draft.with_reports(draft.present_members):
            alarms = [
                alarm
                for alarm in report.reported_findings
                if alarm.number > member.last_finding_number
            ]
            if alarms:
                draft.update_member(member.peer.name, last_finding_number=alarms[-1].number)
            for alarm in sorted(alarms, key=lambda alarm: -alarm.action):
                if not self._act_on_finding(draft, draft.members[member.peer.name], report, alarm):
                    finding = alarm.finding
                    about = {"kind": finding.kind, "gpu": finding.gpu, "text": finding.text}
                    draft.log_event("finding", node=member.peer.name, **about)

    def quarantine_network_faults(self, draft: Proposal) -> None:
        """Once the job has failed, a port that is down is one that it may have needed."""
        if draft.job.live or draft.job.stop_reason is StopReason.PLANNED:
            return
        for member, contact, _ in draft.with_reports(
            [m for m in draft.present_members if m.active]
        ):
            for ailment in filter(self._is_deferrable, contact.telemetry.active_findings):
                quarantine = Quarantine(ailment.text, soft=True, probation=True)
                if quarantine_rules.try_quarantine(draft, member.peer.name, quarantine):
                    draft.log_event("quarantined", node=member.peer.name, reason=ailment.text)

    def handle_crash(self, draft: Proposal) -> None:
        """Hosts' clocks differ, so "first" is the order in which this one heard of it."""
        seated = draft.active_nodes()
        troubled = [
            (c.failure_reported_at, m, r) for m, c, r in seated if c.failure_reported_at is not None
        ]
        if not (troubled and draft.job.live):
            return
        at, member, report = min(
            troubled, key=lambda one: (bool(one[2].failure and one[2].failure.lost_peer), one[0])
        )
        failure = report.failure
        if failure is None:
            return
        if failure.lost_peer:
            ended = [
                one
                for one in seated
                if one[2].worker_state in (WorkerGroupState.FAILED, WorkerGroupState.DONE)
            ]
            patience_s = ROOT_CAUSE_TIMEOUT_S + draft.settings.node_timeout
            if len(ended) < draft.job.node_count and draft.wait_for(at, patience_s):
                return
            if done := next(
                (one for one in ended if one[2].worker_state is WorkerGroupState.DONE), None
            ):
                member, _, report = done
                rank = draft.ranks_of(member)[0]
                failure = WorkerFailure(
                    rank,
                    failure.at,
                    describe_early_exit(rank, failure),
                    fault_domain=FaultDomain.USER,
                )
        elif (
            draft.job.node_count > 1 and not failure.signature and draft.wait_for(at, SIGNAL_RACE_S)
        ):
            return
        evidence = f"{failure.summary}\n{failure.detail}".strip()
        cause = _CAUSE_BY_DOMAIN.get(failure.fault_domain or FaultDomain.NONE, "crash")
        fault = Incident(cause, member.peer.name, [failure.rank], evidence, failure.fault_domain)
        doubtful = any(name in failure.signature for name in _HARDWARE_FAULT_SIGNALS)
        # A download that finds no route, say, is no fault of the node's.
        is_hardware = failure.fault_domain in (
            (FaultDomain.GPU,) if failure.is_exception else _HARDWARE_DOMAINS
        )
        self._record_failure(
            draft, fault, at, is_hardware, doubtful, report.suspects_warm_start, failure.exit_status
        )

    def handle_non_finite_weights(self, draft: Proposal) -> None:
        """Ends the job, since a restart from the last good snapshot would repeat the same steps."""
        for member, _, report in draft.active_nodes():
            if draft.job.live and report.snapshot_report.first_non_finite:
                key, rank = report.snapshot_report.first_non_finite
                if key.generation == draft.job.generation:
                    evidence = (
                        f"rank {rank}'s weights are not finite at step {key.step}. The last good "
                        "step is kept. If such values are intended, pass check_finite=False"
                    )
                    fault = Incident("crash", member.peer.name, [rank], evidence, FaultDomain.USER)
                    self._record_failure(draft, fault, draft.now, exit_status=EXIT_FAILED)

    def handle_early_exit(self, draft: Proposal, step: int, last_step: int) -> None:
        evidence = f"every worker exited with status 0 at step {step}, short of step {last_step}"
        self._record_failure(
            draft, Incident("crash", None, [], evidence, FaultDomain.USER), draft.now
        )

    def handle_hang(self, draft: Proposal) -> None:
        job, seated, before = draft.job, draft.active_nodes(), self._hang_diagnosis
        if not job.live or any(r.worker_state is WorkerGroupState.FAILING for _, _, r in seated):
            self._hang_diagnosis, self._stacks_requested_at = None, None
            return
        fresh = [
            c
            for _, c, _ in seated
            if draft.now - c.last_heartbeat_at < 4 * draft.settings.heartbeat_s
        ]
        quiet = {one.rank: one for contact in fresh for one in contact.telemetry.stalled_ranks}
        if not job.history.has_progressed and any(
            c.telemetry.since_progress_s is not None for c in fresh
        ):
            draft.update_job(history=replace(job.history, has_progressed=True))
        world = job.node_count * draft.settings.nproc_per_node
        self._hang_diagnosis = found = hangs.diagnose_hang(
            quiet, world, self._policy, draft.job.history
        )
        if before and (found is None or found.stalled_s < before.stalled_s / 2):
            self._clear_suspicion(draft, before, len(fresh) == job.node_count)
        if found is None:
            return
        if (
            before
            and self._stacks_requested_at is not None
            and found.remaining_s > 0
            and not found.is_expected_pause
        ):
            # Saving its flight record makes a rank look busy. Only progress clears it now.
            self._hang_diagnosis = found = replace(before, stalled_s=found.stalled_s)
        if found.remaining_s > 0:
            self._stacks_requested_at = None
            self._warn_of_hang(draft, found)
        elif self._stacks_requested_at is None:  # nothing is killed before its stack is saved
            self._stacks_requested_at = draft.now
            draft.update_job(stack_dump_number=job.stack_dump_number + 1)
            draft.wait_for(draft.now, STACK_DUMP_TIMEOUT_S)
        elif all(
            report.stack_dump_number == job.stack_dump_number for _, _, report in seated
        ) or not draft.wait_for(self._stacks_requested_at, STACK_DUMP_TIMEOUT_S):
            self._record_hang(draft, found)

    def handle_stragglers(self, draft: Proposal) -> None:
        if (
            not draft.job.live
            or draft.job.graceful_stop_reason
            or self._policy.stragglers == "off"
            or draft.now < self._stragglers_checked_at + 0.4
        ):
            return
        self._stragglers_checked_at = draft.now
        paces = (
            pace for _, contact, _ in draft.active_nodes() for pace in contact.telemetry.busy_shares
        )
        for slow in find_stragglers(paces)[:8]:
            if draft.job.live and (member := draft.member_for_rank(slow.rank)):
                self._handle_straggler(draft, member, slow)

    def _is_deferrable(self, finding: Finding) -> bool:
        return (
            finding.fault_domain is FaultDomain.NETWORK
            and self._policy.action_for(finding) is FaultAction.SIDELINE
        )

    def _act_on_finding(
        self, draft: Proposal, member: ClusterMember, report: NodeReport, alarm: ReportedFinding
    ) -> bool:
        finding, name, job = alarm.finding, member.peer.name, draft.job
        ranks = draft.ranks_of(member)
        if finding.local_rank is not None:
            ranks = ranks[finding.local_rank : finding.local_rank + 1]
        evidence = finding.text
        if report.failure and report.generation == job.generation and job.live:
            evidence += f"\n{report.failure.summary}"
        cause = "gpu_fault" if finding.gpu else "node_fault"
        fault = Incident(cause, name, ranks, evidence, finding.fault_domain, finding.gpu)
        trains = member.active and job.live
        if alarm.action is FaultAction.RESTART and trains and alarm.generation == job.generation:
            self._record_failure(
                draft, fault, draft.now, is_hardware=finding.fault_domain in _HARDWARE_DOMAINS
            )
            return True
        if alarm.action < FaultAction.SIDELINE or (
            member.quarantine and not member.quarantine.soft
        ):
            return False
        if trains and self._is_deferrable(finding):
            return False
        may_restart = job.may_restart(draft.settings)
        if trains and alarm.action is FaultAction.SIDELINE and not may_restart:
            return False  # the job is healthy, and stopping it would end it
        soft, may_pass = alarm.action is FaultAction.SIDELINE, self._is_deferrable(finding)
        quarantine = Quarantine(finding.text, finding.gpu, soft, probation=may_pass)
        if not quarantine_rules.try_quarantine(draft, name, quarantine):
            return False
        draft.log_incident(fault, "quarantine")
        if trains:
            self._recovery_timer.halt_after_fault(draft, f"{name}: {finding.text}", draft.now)
            draft.update_member(name, active=False)  # its workers may be stuck in the driver
        return True

    def _record_failure(
        self,
        draft: Proposal,
        fault: Incident,
        at: float,
        is_hardware: bool = False,
        doubtful: bool = False,
        excused: bool = False,
        exit_status: int | None = None,
    ) -> None:
        """`doubtful` is for a fault that may be the node's, or just as well the rank's."""
        summary, action, verdict = fault.evidence.partition("\n")[0], "restart", None
        if draft.job.state is not JobState.RUNNING:
            draft.mark_running()
        free = excused or is_hardware
        if (
            fault.node
            and (is_hardware or doubtful)
            and quarantine_rules.count_node_failure(draft, fault.node)
        ):
            reason = (
                f"blamed {quarantine_rules.MAX_NODE_FAILURES} times in a day, last for: {summary}"
            )
            rank = None if is_hardware else fault.ranks[0]
            free = quarantine_rules.try_quarantine(
                draft, fault.node, Quarantine(reason, soft=True, rank=rank)
            )
            action = "quarantine" if free else action
        if exit_status is not None:
            verdict = JobResult(JobState.FAILED, exit_status, summary)
        elif not draft.job.may_restart(draft.settings):
            verdict = not_restarted_result(summary)
        elif not free:
            under_way = draft.now > self._recovery_timer.generation_started_at + START_UP_S or any(
                report.has_progressed for _, _, report in draft.active_nodes()
            )
            budget, newest = draft.job.budget, self._snapshot_planner.snapshot_plan.newest_complete
            budget = (
                budgets.advance_safe_step(budget, newest.step, newest.directory)
                if newest
                else budget
            )
            budget = budgets.charge_failure(budget, under_way, draft.now)
            draft.update_job(budget=budget)
            self._recovery_timer.backoff_until = draft.now + budgets.backoff_s(budget)
            is_script_error = fault.fault_domain is FaultDomain.USER
            if why := budgets.exhaustion_reason(
                budget, draft.settings.max_restarts, is_script_error
            ):
                verdict = JobResult(JobState.FAILED, EXIT_FAILED, f"gave up: {why}")
        draft.log_incident(fault, "fail" if verdict else action)
        draft.update_job(culprits=(draft.job.generation, tuple(fault.ranks)))
        self._recovery_timer.halt_after_fault(
            draft, summary, at, StopReason.HANG if fault.cause == "hang" else StopReason.FAULT
        )
        if verdict:
            draft.end_job(verdict)

    def _record_hang(self, draft: Proposal, found: hangs.HangDiagnosis) -> None:
        lessons = draft.job.history
        if not found.is_stopped:
            verdicts = 1 + (
                lessons.consecutive_hangs if lessons.last_hang_location == found.location else 0
            )
            draft.update_job(
                history=replace(
                    lessons, last_hang_location=found.location, consecutive_hangs=verdicts
                )
            )
        holders = [member for member in map(draft.member_for_rank, found.ranks) if member]
        names = list(dict.fromkeys(member.peer.name for member in holders))
        lines = [f"no progress for {found.stalled_s:.0f} s: {found.text}"]
        blame = FaultDomain.NETWORK if found.is_network_fault else None
        for member, contact, _ in draft.active_nodes():
            for ailment in contact.telemetry.active_findings:
                if member.peer.name in names or ailment.fault_domain is blame:
                    lines.append(f"on {member.peer.name}: {ailment.text}")
        fault = Incident("hang", names[0] if names else None, found.ranks, "\n".join(lines), blame)
        self._hang_diagnosis, self._stacks_requested_at, self._has_warned = None, None, False
        doubtful = len(names) == 1 and not found.is_stopped
        self._record_failure(draft, fault, draft.now - found.stalled_s, doubtful=doubtful)

    def _warn_of_hang(self, draft: Proposal, found: hangs.HangDiagnosis) -> None:
        known_s = 1.5 * draft.job.history.longest_stall_s
        halfway_s = (found.stalled_s + found.remaining_s) / 2
        if found.stalled_s >= min(_SUSPECT_AFTER_S, self._policy.hang_timeout_s, halfway_s):
            draft.update_job(suspected_hang=found.text)
        if not self._has_warned and found.stalled_s >= max(self._policy.hang_timeout_s, known_s):
            self._has_warned = True
            about = {"ranks": found.ranks[:1024], "text": found.text, "starting": found.is_starting}
            draft.log_event("suspect", seconds=found.stalled_s, **about)

    def _clear_suspicion(
        self, draft: Proposal, before: hangs.HangDiagnosis, all_heard: bool
    ) -> None:
        self._stacks_requested_at, self._has_warned = None, False
        draft.update_job(suspected_hang=None)
        lessons = draft.job.history
        matters_s = max(
            lessons.longest_stall_s, self._policy.hang_timeout_s / hangs.LONGEST_PAUSE_FACTOR
        )
        came_back = any(
            (c.telemetry.since_progress_s or 0) < before.stalled_s
            for _, c, _ in draft.active_nodes()
        )
        if (
            all_heard
            and came_back
            and not before.is_expected_pause
            and before.stalled_s > matters_s
        ):
            draft.update_job(history=replace(lessons, longest_stall_s=math.ceil(before.stalled_s)))

    def _handle_straggler(self, draft: Proposal, member: ClusterMember, slow: Straggler) -> None:
        name, local_rank = member.peer.name, slow.rank % draft.settings.nproc_per_node
        ailments = [
            ailment
            for _, contact, _ in draft.with_reports([member])
            for ailment in contact.telemetry.active_findings
            if ailment.kind in SLOWDOWN_KINDS and ailment.local_rank == local_rank
        ]
        summary = (
            f"rank {slow.rank} is {slow.ratio:.1f} times as slow as its peers: it spends "
            f"{slow.busy_share:.0%} of its time outside collectives, and they {slow.peer_busy_share:.0%}"
        )
        replaced = False
        pays = (
            quarantine_rules.size_without_one_node(draft) * slow.potential_speedup
            > draft.job.node_count
        )
        pays = pays and draft.job.may_restart(draft.settings)
        if pays and (ailments or self._policy.stragglers == "replace"):
            rank = None if ailments else slow.rank
            quarantine = Quarantine(summary, soft=True, probation=True, rank=rank)
            replaced = quarantine_rules.try_quarantine(draft, name, quarantine)
        reported_at = self._straggler_reported_at.get((name, slow.rank), -math.inf)
        if not replaced and draft.now < reported_at + _STRAGGLER_REPORT_INTERVAL_S:
            return
        self._straggler_reported_at[name, slow.rank] = draft.now
        lines = [summary, *(ailment.text for ailment in ailments)]
        blame, gpu = (FaultDomain.GPU, ailments[0].gpu) if ailments else (None, None)
        if not ailments and slow.rank in draft.job.history.faulty_ranks:
            blame = FaultDomain.USER
            lines.append("it was slow on another node too: look at its data or its code")
        fault = Incident("straggler", name, [slow.rank], "\n".join(lines), blame, gpu)
        draft.log_incident(fault, "quarantine" if replaced else "report")
