"""When this node's agent has no more part in the job, and with what verdict."""

from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.consensus.leader import Leader
from elasticd.agent.core.consensus.roles import Consensus, Follower
from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.journal_events import EndedEntry
from elasticd.agent.core.model.job import EXIT_FAILED, EXIT_USAGE, JobResult, JobState

_LOG_PROBLEM_AFTER_S = 8.0  # an election or a store's start takes less, and is no news


class ShutdownPolicy:
    def __init__(self, known: ConsensusState, membership: Consensus, now: float) -> None:
        self._consensus_state = known
        self._consensus = membership
        self.idle_since = now  # while its workers run, a node does not give up
        self._last_logged_problem = ""

    def decide_result(
        self, leaving: JobResult | None, generation: int, now: float
    ) -> JobResult | None:
        known, membership = self._consensus_state, self._consensus
        record, policy = known.cluster_state, known.policy
        if membership.rejection_reason:
            return JobResult(JobState.FAILED, EXIT_USAGE, membership.rejection_reason)
        if record and (verdict := record.job.result):
            if verdict.state is not JobState.STOPPED or leaving:
                return verdict
            known.is_participant = False  # a stopped job is there to be started again
        if leaving:
            leads = isinstance(membership.role, Leader)
            if not (record and record.find_member(policy.me)) and not (leads and record is None):
                return leaving
        trouble = membership.commit_problem(now)
        if trouble is None:
            self._last_logged_problem = ""
            return None
        since, reason = trouble
        if now > since + _LOG_PROBLEM_AFTER_S and reason != self._last_logged_problem:
            self._last_logged_problem = reason
            known.actions.append(
                LogEvent.create({"type": "trouble", "reason": reason}, generation, now)
            )
        waited_s = now - max(since, self.idle_since)
        if leaving:
            return leaving if waited_s >= policy.settings.node_timeout else None
        if waited_s < policy.join_timeout_s:
            return None
        return JobResult(JobState.FAILED, EXIT_FAILED, f"gave up after {waited_s:.0f} s: {reason}")

    def try_exit(self, verdict: JobResult, generation: int, now: float) -> bool:
        """Returns False while the others still need this node to lead."""
        known, role = self._consensus_state, self._consensus.role
        if (
            isinstance(role, Leader)
            and not self._consensus.commit_problem(now)
            and role.is_needed(now)
        ):
            return False
        if isinstance(role, Follower):
            known.send(role.leader.address, known.make_heartbeat(now))
        has_job_ended = known.cluster_state and known.cluster_state.job.result
        entry: EndedEntry = {
            "type": "job_ended" if has_job_ended else "agent_ended",
            "state": verdict.state.value,
            "exit_status": verdict.exit_status,
            "reason": verdict.reason,
            "last_step": verdict.last_step,
            "lost_steps": verdict.lost_steps,
        }
        known.actions.append(LogEvent.create(entry, generation, now))
        return True
