"""When this node's agent has no more part in the job, and with what verdict."""

from elasticd.agent.core.actions import Note
from elasticd.agent.core.knowledge import Knowledge
from elasticd.agent.core.leader import Leader
from elasticd.agent.core.membership import Follower, Membership
from elasticd.agent.core.record import EXIT_FAILED, EXIT_USAGE, JobState, Verdict

_QUIET_S = 8.0  # an election or a store's start takes less, and is no news


class Ending:
    def __init__(self, known: Knowledge, membership: Membership, now: float) -> None:
        self._known = known
        self._membership = membership
        self.idle_since = now  # while its workers run, a node does not give up
        self._last_trouble = ""

    def verdict(self, leaving: Verdict | None, generation: int, now: float) -> Verdict | None:
        known, membership = self._known, self._membership
        record, policy = known.record, known.policy
        if membership.refusal:
            return Verdict(JobState.FAILED, EXIT_USAGE, membership.refusal)
        if record and (verdict := record.job.verdict):
            if verdict.state is not JobState.STOPPED or leaving:
                return verdict
            known.involved = False  # a stopped job is there to be started again
        if leaving:
            leads = isinstance(membership.role, Leader)
            if not (record and record.member(policy.me)) and not (leads and record is None):
                return leaving
        trouble = membership.trouble(now)
        if trouble is None:
            self._last_trouble = ""
            return None
        since, reason = trouble
        if now > since + _QUIET_S and reason != self._last_trouble:
            self._last_trouble = reason
            known.actions.append(Note(round(now, 6), "trouble", generation, {"reason": reason}))
        waited_s = now - max(since, self.idle_since)
        if leaving:
            return leaving if waited_s >= policy.settings.node_timeout else None
        if waited_s < policy.join_timeout_s:
            return None
        return Verdict(JobState.FAILED, EXIT_FAILED, f"gave up after {waited_s:.0f} s: {reason}")

    def take_leave(self, verdict: Verdict, generation: int, now: float) -> bool:
        """Returns False while the others still need this node to lead."""
        known, role = self._known, self._membership.role
        if isinstance(role, Leader) and not self._membership.trouble(now) and role.is_needed(now):
            return False
        if isinstance(role, Follower):
            known.send(role.leader.address, known.beat(now))
        kind = "job_ended" if known.record and known.record.job.verdict else "agent_ended"
        details = vars(verdict) | {"state": verdict.state.value}
        known.actions.append(Note(round(now, 6), kind, generation, details))
        return True
