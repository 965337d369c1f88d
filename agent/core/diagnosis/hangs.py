"""Decides whether a stall is a hang: `diagnose_hang` says how much longer the stall may last.

Killing a healthy job is worse than ending a hang late, so weaker evidence gets a longer timeout.
`hang_culprits.py` collects the evidence, and `controller/recovery/hang_handler.py` acts on the
diagnosis. docs/how-to/hang-timeouts.md lists the timeouts.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from elasticd.agent.core.diagnosis.hang_culprits import (
    HangEvidence,
    StalledRanks,
    find_culprits,
    is_blocked,
)
from elasticd.agent.core.diagnosis.rank_text import (
    at_location,
    name_ranks,
    rank_numbers,
    ranks_are,
    ranks_wait,
)
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.core.model.job import JobHistory
from elasticd.agent.core.model.telemetry import StalledRank

STOPPED_RANK_TIMEOUT_S = 3.0
# The hang timeout is at least this many times the longest stall that the job has recovered from.
LONGEST_PAUSE_FACTOR = 3
# For ranks that no other rank waits for, and to which no process group's timeout may apply.
_NO_GROUP_TIMEOUT_S = 1800.0
_MAX_DOUBLINGS = 10


class HangDiagnosis(Struct, frozen=True, kw_only=True):
    ranks: list[int]  # the culprits; empty if the evidence points to no rank
    text: str
    location: str = ""  # the first suspect's source location
    stalled_s: float
    remaining_s: float = math.inf  # until the stall counts as a hang
    is_expected_pause: bool = True  # so its length must not raise the job's hang timeout
    is_network_fault: bool = False
    is_stopped: bool = False  # the culprits were stopped by a signal
    is_starting: bool = False  # no rank has had a step or a collective yet, and none waits


def diagnose_hang(
    stalled: StalledRanks, world_size: int, policy: HealthPolicy, history: JobHistory
) -> HangDiagnosis | None:
    """Returns None unless the stalled ranks hold up the job. `remaining_s` <= 0 means a hang."""
    live = [state for state in stalled.values() if not state.has_ended]
    if not live:
        return None
    stalled_s = min(state.since_progress_s for state in live)
    if debugged := [state for state in live if state.is_debugged]:
        text = f"a debugger holds {name_ranks(debugged)}"
        return HangDiagnosis(ranks=rank_numbers(debugged), text=text, stalled_s=stalled_s)
    stopped = [state for state in live if state.is_stopped]
    waiters = [state for state in live if state.is_waiting and not state.is_stopped]
    if stopped and waiters:
        return _diagnose_stopped_ranks(stopped, waiters)
    if len(stopped) == len(live) and len(stalled) == world_size:
        return HangDiagnosis(ranks=[], text="the workers are suspended", stalled_s=stalled_s)
    evidence = find_culprits(stalled, world_size)
    if evidence is None:
        return None
    diagnosis = _Stall(evidence, live, policy, history).diagnose()
    return replace(
        diagnosis, remaining_s=min(diagnosis.remaining_s, _waiters_remaining_s(evidence))
    )


def _diagnose_stopped_ranks(
    stopped: Sequence[StalledRank], waiters: Sequence[StalledRank]
) -> HangDiagnosis:
    stopped_s = max(state.unresponsive_s for state in stopped)
    waited_s = max(state.since_progress_s for state in waiters)
    stalled_s = min(stopped_s, waited_s)
    text = (
        f"{ranks_are(stopped)} stopped by SIGSTOP or a similar signal{at_location(stopped)}, "
        f"and {ranks_wait(waiters)}"
    )
    return HangDiagnosis(
        ranks=rank_numbers(stopped),
        text=text,
        stalled_s=stalled_s,
        remaining_s=STOPPED_RANK_TIMEOUT_S - stalled_s,
        is_stopped=True,
    )


def _waiters_remaining_s(evidence: HangEvidence) -> float:
    """Returns the time until a waiter reaches its process group's timeout.

    The hang is declared by then, so that the culprit is blamed rather than the waiter that fails.
    """
    remaining = [
        point.groups[waiter.rank].timeout_s - waiter.since_progress_s
        for point in evidence.wait_points
        for waiter in point.waiters
        if waiter.rank in point.groups
    ]
    return min(remaining, default=math.inf)


class _Stall:
    """Chooses the timeout that fits the evidence of one stall."""

    def __init__(
        self,
        evidence: HangEvidence,
        live: list[StalledRank],
        policy: HealthPolicy,
        history: JobHistory,
    ) -> None:
        self._evidence = evidence
        self._live = live
        self._policy = policy
        self._history = history
        self._waiters = evidence.waiters
        self._suspects = evidence.culprits or self._waiters or live
        self._involved = [*self._suspects, *(self._waiters or live)]
        if self._waiters:
            suspects_s = min(state.since_progress_s for state in self._suspects)
            waited_s = max(state.since_progress_s for state in self._waiters)
            self._stalled_s = min(suspects_s, waited_s)
        else:
            self._stalled_s = min(state.since_progress_s for state in self._involved)
        # Repeated hangs at one location double the timeouts, so that a wrong diagnosis cannot loop.
        self._timeout_factor = 1.0
        if self._suspects[0].location == history.last_hang_location:
            self._timeout_factor = 2.0 ** min(_MAX_DOUBLINGS, max(0, history.consecutive_hangs - 1))

    def diagnose(self) -> HangDiagnosis:
        text = self._evidence.text
        diagnosis = HangDiagnosis(
            ranks=rank_numbers(self._evidence.culprits),
            text=text,
            location=self._suspects[0].location,
            stalled_s=self._stalled_s,
            is_network_fault=self._evidence.is_network_fault,
        )
        if overdue := [state for state in self._involved if state.is_overdue]:
            text += f": {name_ranks(overdue)} missed the deadline of the phase {overdue[0].phase!r}"
            return replace(diagnosis, text=text, remaining_s=0.0)
        if phase := self._phase_that_suspends_timeout():
            return replace(diagnosis, text=f"{text}, in the phase {phase!r}")
        if any(state.is_starting for state in self._suspects):
            if self._history.has_progressed or self._waiters:
                remaining_s = self._policy.start_timeout_s * self._timeout_factor - self._stalled_s
                return replace(diagnosis, text=f"{text}, during start-up", remaining_s=remaining_s)
            text = (
                f"{ranks_are(self._suspects)} still starting{at_location(self._suspects)}, "
                "with no step or collective so far"
            )
            return replace(diagnosis, text=text, is_starting=True)
        if finished := [state for state in self._involved if state.is_in_final_save]:
            text += (
                f": {name_ranks(finished)} left the training loop before the others, so check "
                "that all ranks take the same number of steps"
            )
        remaining_s = min(self._remaining_s_if_busy(), self._remaining_s_if_idle())
        return replace(diagnosis, text=text, remaining_s=remaining_s, is_expected_pause=False)

    def _phase_that_suspends_timeout(self) -> str | None:
        """Returns the name of a declared phase whose deadline replaces the hang timeout.

        The final save needs every rank. It cannot end while a rank that has not begun it waits in a
        collective, so in that case the hang timeout still applies.
        """
        in_phase = [state for state in self._involved if state.phase is not None]
        if any(state.is_waiting and state.phase is None for state in self._involved):
            in_phase = [state for state in in_phase if not state.is_in_final_save]
        return in_phase[0].phase if in_phase else None

    @property
    def _hang_timeout_s(self) -> float:
        learned_s = LONGEST_PAUSE_FACTOR * self._history.longest_stall_s
        return max(self._policy.hang_timeout_s, learned_s) * self._timeout_factor

    @property
    def _suspects_are_exiting(self) -> bool:
        return all(state.is_exiting for state in self._suspects)

    def _remaining_s_if_busy(self) -> float:
        """Returns the time left for suspects that are at work: the process group's timeout."""
        points = self._evidence.wait_points
        group_timeouts = [group.timeout_s for point in points for group in point.groups.values()]
        if not group_timeouts and len(self._live) > 1:
            # No rank waits in a collective, so use the default process group, which comes first.
            group_timeouts = [state.groups[0].timeout_s for state in self._involved if state.groups]
        # A rank without live peers may work for ever, since it cannot show any other progress.
        timeout_s = math.inf
        if group_timeouts:
            timeout_s = max(min(group_timeouts), self._hang_timeout_s) * self._timeout_factor
        if self._suspects_are_exiting:
            timeout_s = min(timeout_s, max(_NO_GROUP_TIMEOUT_S, self._hang_timeout_s))
        return timeout_s - self._stalled_s

    def _remaining_s_if_idle(self) -> float:
        """Returns the time left for suspects that do no work, or infinity if one of them does."""
        stuck_s = self._stalled_s
        for state in self._suspects:
            if not self._evidence.is_conclusive:
                stuck_s = min(stuck_s, state.stuck_s)
            elif state.since_moved_s is not None:
                # A rank with a pending transfer may still be computing, and then its stack changes.
                stuck_s = min(stuck_s, state.since_moved_s)
        if not is_blocked(stuck_s, self._stalled_s):
            return math.inf
        if self._waiters or self._evidence.is_conclusive or self._suspects_are_exiting:
            return self._hang_timeout_s - stuck_s
        return max(_NO_GROUP_TIMEOUT_S, self._hang_timeout_s) - stuck_s
