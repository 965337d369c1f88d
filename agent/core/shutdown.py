"""Decides when this node's agent exits, and with what result."""

from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.consensus.follower import Follower
from elasticd.agent.core.consensus.leader import Leader
from elasticd.agent.core.consensus.roles import Consensus
from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.journal_events import EndedEntry
from elasticd.agent.core.model.job import EXIT_FAILED, EXIT_USAGE, JobResult, JobState

# A normal election or the start of a c10d store takes less time, and is not worth a log line.
_LOG_PROBLEM_AFTER_S = 8.0


class ShutdownPolicy:
    def __init__(self, state: ConsensusState, consensus: Consensus, now: float) -> None:
        self._state = state
        self._consensus = consensus
        self._idle_since = now
        self._last_logged_problem = ""

    def restart_timeout(self, now: float) -> None:
        """Restarts the wait for a commit, which times out only while no workers run."""
        self._idle_since = now

    def decide_result(
        self, leave_result: JobResult | None, generation: int, now: float
    ) -> JobResult | None:
        """Returns the agent's result, or None if the agent should keep running."""
        state, consensus = self._state, self._consensus
        cluster = state.cluster_state
        if consensus.rejection_reason:
            return JobResult(JobState.FAILED, EXIT_USAGE, consensus.rejection_reason)
        if cluster and (result := cluster.job.result):
            if result.state is not JobState.STOPPED or leave_result:
                return result
            state.leave_run()  # a node that did not ask for the stop starts the job again
        if leave_result:
            is_member = cluster and cluster.find_member(state.me)
            is_creating_run = cluster is None and isinstance(consensus.role, Leader)
            if not (is_member or is_creating_run):
                return leave_result
        return self._give_up_if_stuck(leave_result, generation, now)

    def try_exit(self, result: JobResult, generation: int, now: float) -> bool:
        """Logs the agent's end and returns True, unless other nodes still need it to lead."""
        role = self._consensus.role
        if isinstance(role, Leader) and not role.commit_problem(now) and role.is_needed(now):
            return False
        if isinstance(role, Follower):
            role.send_heartbeat(now)
        cluster = self._state.cluster_state
        entry: EndedEntry = {
            "type": "job_ended" if cluster and cluster.job.result else "agent_ended",
            "state": result.state.value,
            "exit_status": result.exit_status,
            "reason": result.reason,
            "last_step": result.last_step,
            "lost_steps": result.lost_steps,
        }
        self._state.actions.append(LogEvent.create(entry, generation, now))
        return True

    def _give_up_if_stuck(
        self, leave_result: JobResult | None, generation: int, now: float
    ) -> JobResult | None:
        """Returns a result if nothing could be committed for too long."""
        problem = self._consensus.commit_problem(now)
        if problem is None:
            self._last_logged_problem = ""
            return None
        since, reason = problem
        if now > since + _LOG_PROBLEM_AFTER_S and reason != self._last_logged_problem:
            self._last_logged_problem = reason
            event = LogEvent.create({"type": "trouble", "reason": reason}, generation, now)
            self._state.actions.append(event)
        waited_s = now - max(since, self._idle_since)
        if leave_result:
            return leave_result if waited_s >= self._state.settings.node_timeout else None
        if waited_s < self._state.policy.join_timeout_s:
            return None
        return JobResult(JobState.FAILED, EXIT_FAILED, f"gave up after {waited_s:.0f} s: {reason}")
