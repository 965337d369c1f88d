"""As the leader: when the next generation forms, and of which nodes."""

from dataclasses import replace

from elasticd.agent.core import seating
from elasticd.agent.core.draft import NAMES_SHOWN, Draft, Seated
from elasticd.agent.core.judge import Timeline, not_restarted
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.messages import Phase
from elasticd.agent.core.plans import Plans
from elasticd.agent.core.record import EXIT_FAILED, Halt, JobState, Member, Verdict
from elasticd.agent.core.roster import Contact, Roster
from elasticd.agent.core.scout import Scout

# A joiner may keep a larger generation waiting while it warms up, or while more keep coming.
MAX_BATCH_S = 60.0
FIRST_HOLD_S, MAX_HOLD_S = 10.0, 600.0


class Forming:
    def __init__(
        self, policy: Policy, roster: Roster, plans: Plans, scout: Scout, timeline: Timeline
    ) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._roster = roster
        self._plans = plans
        self._scout = scout
        self._timeline = timeline
        self._short_since: float | None = None

    def grow(self, draft: Draft) -> None:
        job = draft.job
        if (
            job.state is not JobState.RUNNING
            or job.winding_down
            or job.size == self._settings.max_nodes
            or not job.may_restart(self._settings)
        ):
            return
        if any(report.phase is not Phase.RUNNING for _, _, report in draft.seated()):
            return  # it is about to end, one way or the other
        joiners = [one for one in self._ready(draft) if not self._is_held(draft, *one[:2])]
        size = draft.size_for(job.size + len(joiners))
        if size > job.size and not self._is_batching(draft, joiners, size):
            draft.note("growing", node_count=size)
            self._plans.halt(draft, f"growing from {job.size} to {size} nodes")

    def form(self, draft: Draft) -> None:
        job = draft.job
        if job.live or self._policy.is_idle or job.is_stop_requested:
            return
        is_final = job.started and not job.may_restart(self._settings)
        # After a planned halt, the other nodes may be about to get the same signal to stop.
        if is_final and job.halt is not Halt.PLANNED:
            draft.end(not_restarted(job.reason))
            return
        ready = self._ready(draft)
        answered = {member.peer.name for member, _, _ in ready}
        for member in draft.present:
            # A node that trained must have stopped. A spare only gets time to find a new leader.
            if member.peer.name not in answered and (
                member.active
                or (
                    not member.quarantine
                    and draft.wait(self._roster.began_at, self._settings.beat_s)
                )
            ):
                return
        if job.paused:
            self._short_since = None  # a pause is no wait for nodes
            draft.update(state=JobState.PAUSED, reason="`elasticctl resume` goes on")
            return
        if ready and not self._scout.is_current(draft, "launch"):
            return
        steady = [one for one in ready if not self._is_held(draft, *one[:2])]
        ready = steady if draft.size_for(len(steady)) else ready
        size = draft.size_for(len(ready))
        if not size:
            self._wait_for_nodes(draft, len(ready))
            return
        self._short_since = None
        if is_final:
            draft.end(not_restarted("a node has left the job"))
            return
        gathering = job.state is JobState.WAITING or not job.started
        if gathering and self._is_batching(draft, ready, size):
            draft.update(state=JobState.WAITING, reason="giving more nodes a moment to join")
        elif not draft.wait(self._timeline.start_at, 0):
            self._start(draft, ready, size)

    def _start(self, draft: Draft, ready: Seated, size: int) -> None:
        job = draft.job
        seats = seating.seat([member for member, _, _ in ready], size)
        for name, member in draft.members.items():
            if name in seats or member.active:
                draft.members[name] = replace(member, active=name in seats, seat=seats.get(name))
        first, _, report = next(one for one in ready if seats.get(one[0].peer.name) == 0)
        draft.update(
            generation=job.generation + 1,
            restarts=job.restarts + 1,
            live=True,
            size=size,
            master=f"{first.peer.host}:{report.port}",
            state=JobState.RECOVERING if job.started else JobState.STARTING,
            reason="starting the workers",
            command=None,
            resumed_from=None,
            restored_from=None,
        )
        self._timeline.formed_at = draft.now

    def _wait_for_nodes(self, draft: Draft, ready: int) -> None:
        if self._short_since is None:
            self._short_since = draft.now
        lost = [name for name, member in draft.members.items() if member.lost][-NAMES_SHOWN:]
        have = f"{ready} of the {self._settings.min_nodes} nodes that the job needs"
        if (resume := draft.job.resume) and resume.world_size:
            workers = f"{ready * self._settings.nproc_per_node} workers"
            have = f"{workers}, and the ZeRO shards of {resume.path} need {resume.world_size}"
        have += f" (lost: {', '.join(lost)})" if lost else ""
        confined = [member.peer.name for member in draft.present if member.quarantine]
        have += f" (quarantined: {', '.join(confined[:NAMES_SHOWN])})" if confined else ""
        timeout_s = self._policy.join_timeout_s
        if not draft.wait(self._short_since, timeout_s):
            reason = f"only {have} after {timeout_s:g} s: --rdzv-conf join_timeout=N waits longer"
            draft.end(Verdict(JobState.FAILED, EXIT_FAILED, reason))
        elif ready + len(confined) == len(draft.present) and draft.job.reason != f"has {have}":
            draft.update(state=JobState.WAITING, reason=f"has {have}")
            draft.note("waiting", reason=draft.job.reason, seconds=timeout_s)

    def _is_batching(self, draft: Draft, joiners: Seated, size: int) -> bool:
        arrivals = [contact.since for _, contact, _ in joiners]
        if not draft.wait(min(arrivals), max(MAX_BATCH_S, self._policy.last_call_s)):
            return False
        if draft.job.live and any(report.warming for _, _, report in joiners):
            return True
        more_could_help = size < self._settings.max_nodes
        return more_could_help and draft.wait(max(arrivals), self._policy.last_call_s)

    def _is_held(self, draft: Draft, member: Member, contact: Contact) -> bool:
        """A node that keeps getting lost has to stay a while before the job depends on it."""
        if member.active or member.losses < 2:
            return False
        hold_s = min(MAX_HOLD_S, FIRST_HOLD_S * 2 ** min(member.losses - 2, 16))
        return draft.wait(contact.since, hold_s)

    def _ready(self, draft: Draft) -> Seated:
        """The nodes that could start a generation now. A spare that has missed beats could not."""
        recently = draft.now - self._settings.node_timeout / 2
        return [
            (member, contact, report)
            for member, contact, report in draft.reporting(draft.present)
            if report.port is not None
            and report.generation == draft.job.generation
            and not (report.leaving or member.draining or member.quarantine)
            and not report.stock.is_sealing
            and not (member.active and draft.job.live)
            and contact.heard_at > recently
        ]
