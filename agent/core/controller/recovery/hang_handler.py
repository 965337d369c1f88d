"""Decides that the job hangs: warns of a stall, has the stacks saved, then halts the generation.

`diagnosis/hangs.py` names the culprits of a stall and chooses its timeout.
"""

import math

from elasticd.agent.core.controller.proposal import (
    MAX_RANKS_LOGGED,
    Incident,
    Proposal,
    ReportingNode,
)
from elasticd.agent.core.controller.recovery.failure_handler import FailureHandler
from elasticd.agent.core.diagnosis.hangs import LONGEST_PAUSE_FACTOR, HangDiagnosis, diagnose_hang
from elasticd.agent.core.messages import WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import FaultDomain

STACK_DUMP_TIMEOUT_S = 3.0
# `elasticctl status` names a suspect after this long, or sooner if the timeout is short.
_SUSPECT_AFTER_S = 10.0
# A stall is logged only if it is this many times as long as any that the job has recovered from.
_UNUSUAL_STALL_FACTOR = 1.5
# A node's telemetry is ignored once it has missed this many heartbeats.
_MAX_MISSED_HEARTBEATS = 4


class HangHandler:
    def __init__(self, failure_handler: FailureHandler) -> None:
        self._failure_handler = failure_handler
        self._diagnosis: HangDiagnosis | None = None
        self._has_warned = False
        self._stacks_requested_at: float | None = None

    def handle_hang(self, proposal: Proposal) -> None:
        nodes = proposal.active_nodes()
        is_crashing = any(node.report.worker_state is WorkerGroupState.FAILING for node in nodes)
        if not proposal.job.live or is_crashing:
            self._diagnosis = None
            self._stacks_requested_at = None
            return
        diagnosis = self._update_diagnosis(proposal, nodes)
        if diagnosis is None:
            return
        if diagnosis.remaining_s > 0:
            self._stacks_requested_at = None
            self._warn(proposal, diagnosis)
        elif self._have_stacks_been_saved(proposal, nodes):
            self._record_hang(proposal, diagnosis)

    def _update_diagnosis(
        self, proposal: Proposal, nodes: list[ReportingNode]
    ) -> HangDiagnosis | None:
        max_age_s = _MAX_MISSED_HEARTBEATS * proposal.settings.heartbeat_s
        telemetries = [
            node.tracked.telemetry
            for node in nodes
            if proposal.now - node.tracked.last_heartbeat_at < max_age_s
        ]
        history = proposal.job.history
        if not history.has_progressed and any(t.since_progress_s is not None for t in telemetries):
            history = replace(history, has_progressed=True)
            proposal.update_job(history=history)
        stalled = {state.rank: state for t in telemetries for state in t.stalled_ranks}
        world_size = proposal.job.node_count * proposal.settings.nproc_per_node
        previous = self._diagnosis
        diagnosis = diagnose_hang(stalled, world_size, proposal.health_policy, history)
        if previous and (diagnosis is None or diagnosis.stalled_s < previous.stalled_s / 2):
            self._clear_suspicion(proposal)
            if len(telemetries) == proposal.job.node_count:
                _learn_from_stall(proposal, previous)
        is_saving_stacks = self._stacks_requested_at is not None
        if previous and diagnosis and is_saving_stacks:
            # Saving its flight recorder makes a rank look busy. From here on, only progress or an
            # expected pause can clear the rank.
            looks_busy = diagnosis.remaining_s > 0 and not diagnosis.is_expected_pause
            if looks_busy:
                diagnosis = replace(previous, stalled_s=diagnosis.stalled_s)
        self._diagnosis = diagnosis
        return diagnosis

    def _have_stacks_been_saved(self, proposal: Proposal, nodes: list[ReportingNode]) -> bool:
        """Asks all nodes to save their stacks, and returns True once they have or time is up."""
        if self._stacks_requested_at is None:
            self._stacks_requested_at = proposal.now
            proposal.update_job(stack_dump_number=proposal.job.stack_dump_number + 1)
        elif all(node.report.stack_dump_number == proposal.job.stack_dump_number for node in nodes):
            return True
        return not proposal.is_waiting(self._stacks_requested_at, STACK_DUMP_TIMEOUT_S)

    def _warn(self, proposal: Proposal, diagnosis: HangDiagnosis) -> None:
        """Names the suspect in the job's status, and logs one warning if the stall is unusual."""
        hang_timeout_s = proposal.health_policy.hang_timeout_s
        halfway_s = (diagnosis.stalled_s + diagnosis.remaining_s) / 2
        if diagnosis.stalled_s >= min(_SUSPECT_AFTER_S, hang_timeout_s, halfway_s):
            proposal.update_job(suspected_hang=diagnosis.text)
        unusual_s = _UNUSUAL_STALL_FACTOR * proposal.job.history.longest_stall_s
        if not self._has_warned and diagnosis.stalled_s >= max(hang_timeout_s, unusual_s):
            self._has_warned = True
            proposal.log_event(
                {
                    "type": "suspect",
                    "seconds": diagnosis.stalled_s,
                    "ranks": diagnosis.ranks[:MAX_RANKS_LOGGED],
                    "text": diagnosis.text,
                    "starting": diagnosis.is_starting,
                }
            )

    def _clear_suspicion(self, proposal: Proposal) -> None:
        self._stacks_requested_at = None
        self._has_warned = False
        proposal.update_job(suspected_hang=None)

    def _record_hang(self, proposal: Proposal, diagnosis: HangDiagnosis) -> None:
        self._diagnosis = None
        self._clear_suspicion(proposal)
        if not diagnosis.is_stopped:
            _count_hang_at(proposal, diagnosis.location)
        members = [proposal.member_for_rank(rank) for rank in diagnosis.ranks]
        names = list(dict.fromkeys(member.peer.name for member in members if member))
        fault_domain = FaultDomain.NETWORK if diagnosis.is_network_fault else None
        lines = [f"no progress for {diagnosis.stalled_s:.0f} s: {diagnosis.text}"]
        for node in proposal.active_nodes():
            for finding in node.tracked.telemetry.active_findings:
                if node.name in names or finding.fault_domain is fault_domain:
                    lines.append(f"on {node.name}: {finding.text}")
        incident = Incident(
            cause="hang",
            node=names[0] if names else None,
            ranks=diagnosis.ranks,
            evidence="\n".join(lines),
            fault_domain=fault_domain,
        )
        self._failure_handler.record_failure(
            proposal,
            incident,
            at=proposal.now - diagnosis.stalled_s,
            may_be_hardware=len(names) == 1 and not diagnosis.is_stopped,
        )


def _count_hang_at(proposal: Proposal, location: str) -> None:
    history = proposal.job.history
    count = history.consecutive_hangs + 1 if location == history.last_hang_location else 1
    history = replace(history, last_hang_location=location, consecutive_hangs=count)
    proposal.update_job(history=history)


def _learn_from_stall(proposal: Proposal, stall: HangDiagnosis) -> None:
    """Remembers the length of a stall that the job has survived, to raise its hang timeout."""
    history = proposal.job.history
    already_allowed_s = proposal.health_policy.hang_timeout_s / LONGEST_PAUSE_FACTOR
    is_longest = stall.stalled_s > max(history.longest_stall_s, already_allowed_s)
    has_recovered = any(
        (node.tracked.telemetry.since_progress_s or 0) < stall.stalled_s
        for node in proposal.active_nodes()
    )
    if has_recovered and is_longest and not stall.is_expected_pause:
        proposal.update_job(history=replace(history, longest_stall_s=math.ceil(stall.stalled_s)))
