"""Who holds the job up, and how long that may last. A false kill is worse than a late one."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct, field

from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.core.model.job import JobHistory
from elasticd.agent.core.model.telemetry import (
    PHASE_SAVING_LAST_STEP,
    ProcessGroupState,
    StalledRank,
)

STOPPED_RANK_TIMEOUT_S = 3.0
LONGEST_PAUSE_FACTOR = (
    3  # a hang lasts longer than so many of the longest pause that the job came back from
)
_NO_GROUP_TIMEOUT_S = 1800.0
_MAX_RANKS_SHOWN = 8

StalledRanks = Mapping[int, StalledRank]


class HangDiagnosis(Struct, frozen=True):
    ranks: list[int]  # empty if the evidence names nobody
    text: str
    location: str
    stalled_s: float
    remaining_s: float  # until it counts as a hang
    is_expected_pause: bool = False  # so its length says nothing about the job's pauses
    is_network_fault: bool = False
    is_stopped: bool = False
    is_starting: bool = False  # no rank has had a step or a collective yet, and none waits


class _WaitPoint(Struct):
    """The ranks that wait at one point, and those that have not come to it."""

    waiters: list[StalledRank] = field(default_factory=list)
    behind: set[int] = field(default_factory=set)
    groups: dict[int, ProcessGroupState] = field(
        default_factory=dict
    )  # by waiter, if the point is known


class _HangEvidence(Struct, frozen=True):
    culprits: list[StalledRank]
    wait_points: list[_WaitPoint]
    text: str
    is_conclusive: bool  # waiting longer could tell no more
    is_network_fault: bool = False

    @property
    def waiters(self) -> list[StalledRank]:
        everyone = {one.rank: one for wait in self.wait_points for one in wait.waiters}
        return [everyone[r] for r in sorted(everyone.keys() - {c.rank for c in self.culprits})]


def diagnose_hang(
    quiet: StalledRanks, world: int, policy: HealthPolicy, lessons: JobHistory
) -> HangDiagnosis | None:
    live = [one for one in quiet.values() if not one.has_ended]
    if not live:
        return None
    stalled_s = min(one.since_progress_s for one in live)
    if debugged := [one for one in live if one.is_debugged]:
        text = f"a debugger holds {_format_stalled_ranks(debugged)}"
        return HangDiagnosis(
            _rank_numbers(debugged), text, "", stalled_s, math.inf, is_expected_pause=True
        )
    stopped = [one for one in live if one.is_stopped]
    waiters = [one for one in live if one.is_waiting and not one.is_stopped]
    if stopped and waiters:
        text = f"{_format_stalled_ranks(stopped)} {_is_or_are(stopped)} stopped by SIGSTOP or a similar signal"
        text += f"{_format_location(stopped)}, and {_describe_waiters(waiters)}"
        stalled_s = min(
            max(s.unresponsive_s for s in stopped), max(w.since_progress_s for w in waiters)
        )
        left_s = STOPPED_RANK_TIMEOUT_S - stalled_s
        return HangDiagnosis(
            _rank_numbers(stopped), text, "", stalled_s, left_s, True, is_stopped=True
        )
    if len(stopped) == len(live) and len(quiet) == world:
        return HangDiagnosis(
            [], "the workers are suspended", "", stalled_s, math.inf, is_expected_pause=True
        )
    case = _evidence_from_waits(quiet, world) or _evidence_without_waits(quiet, live, world)
    return _apply_timeouts(case, live, policy, lessons) if case else None


def _blocked_wait_points(quiet: StalledRanks, world: int) -> list[_WaitPoint]:
    """Only those that no rank which is still making progress could end."""
    waits: dict[object, _WaitPoint] = defaultdict(_WaitPoint)
    for one in quiet.values():
        pending = [group for group in one.groups or () if group.pending_seq_id is not None]
        for group in pending:
            wait = waits[group.name, group.members, group.pending_seq_id]
            wait.waiters.append(one)
            wait.groups[one.rank] = group
        if (
            one.is_waiting and not pending
        ):  # in a receive, or in setting up: no recorder knows of it
            waits[None].waiters.append(one)
    for wait in waits.values():
        if point := next(iter(wait.groups.values()), None):
            members = (
                r for a, b, step in point.members for r in range(a, min(b, world), step or 1)
            )
            wait.behind = {rank for rank in members if not _has_entered(quiet.get(rank), point)}
        else:
            wait.behind = {r for r in range(world) if r not in quiet or not quiet[r].is_waiting}
    hopeful = set(range(world)) - quiet.keys()
    dead = list(waits.values())
    while alive := [wait for wait in dead if wait.behind & hopeful]:
        dead = [wait for wait in dead if not wait.behind & hopeful]
        hopeful.update(one.rank for wait in alive for one in wait.waiters)
    return dead


def _has_entered(one: StalledRank | None, theirs: ProcessGroupState) -> bool:
    groups = (one.groups or ()) if one else ()
    return any(
        g.name == theirs.name and g.last_seq_id >= (theirs.pending_seq_id or 0) for g in groups
    )


def _evidence_from_waits(quiet: StalledRanks, world: int) -> _HangEvidence | None:
    waits = _blocked_wait_points(quiet, world)
    if not waits:
        return None
    behind = [quiet[rank] for rank in sorted({rank for wait in waits for rank in wait.behind})]
    if roots := [one for one in behind if not one.is_waiting]:
        roots = [one for one in roots if not one.has_ended] or roots
        wait = next(wait for wait in waits if roots[0].rank in wait.behind)
        return _HangEvidence(
            roots,
            waits,
            f"{_describe_state(roots)}, and {_describe_wait_point(wait)}",
            is_conclusive=False,
        )
    if any(one.groups is None for wait in waits for one in wait.waiters):
        return None  # the next look will tell
    for wait in waits:
        operations = {rank: group.operation for rank, group in wait.groups.items()}
        if len(set(operations.values())) > 1:
            odd = [quiet[rank] for rank in _minority_ranks(operations) or sorted(operations)]
            usual = next(op for op in operations.values() if op != operations[odd[0].rank])
            text = (
                f"{_format_stalled_ranks(odd[:1] if len(odd) == len(operations) else odd)} called "
            )
            text += (
                f"{operations[odd[0].rank]}{_format_location(odd)} where the others called {usual}"
            )
            return _HangEvidence(odd, waits, text, is_conclusive=True)
    if behind:  # they wait for each other, and the smaller side is the one that has strayed
        wait = min((wait for wait in waits if wait.behind), key=lambda wait: len(wait.behind))
        fewest = [w.behind for w in waits if len(w.behind) == len(wait.behind)]
        odd = [quiet[rank] for rank in sorted(set().union(*fewest))]
        text = f"{_format_stalled_ranks(odd)} skipped a collective and went on to wait{_format_location(odd)}"
        return _HangEvidence(
            odd, waits, f"{text}, while {_describe_wait_point(wait)}", is_conclusive=True
        )
    waiters = [one for wait in waits for one in wait.waiters]
    # On CUDA, a host enqueues what its GPU never starts. NCCL's waiting kernels keep a GPU busy.
    idle = [one for one in waiters if one.gpu_busy is False]
    if 0 < len(idle) < sum(bool(one.gpu_busy) for one in waiters):
        return _HangEvidence(
            idle,
            waits,
            f"all ranks wait, but the GPU of {_format_stalled_ranks(idle)} is idle",
            True,
        )
    text = f"{_describe_wait_point(waits[0])}, and no rank is behind: the network is the suspect"
    return _HangEvidence([], waits, text, is_conclusive=True, is_network_fault=True)


def _evidence_without_waits(
    quiet: StalledRanks, live: list[StalledRank], world: int
) -> _HangEvidence | None:
    is_over = len(quiet) == world and all(one.is_exiting for one in live)
    if odd := [one for one in live if one.is_overdue] or live * is_over:
        return _HangEvidence(odd, [], _describe_state(odd), is_conclusive=False)
    if len(quiet) < world or any(one.is_waiting for one in live):
        return None
    if len(live) < world or world == 1:
        odd = live
    else:
        odd = [quiet[rank] for rank in _minority_ranks({one.rank: one.location for one in live})]
    return _HangEvidence(
        odd, [], f"{_describe_state(odd or live)}, and no rank waits for another", False
    )


def _apply_timeouts(
    case: _HangEvidence, live: list[StalledRank], policy: HealthPolicy, lessons: JobHistory
) -> HangDiagnosis:
    waiters = case.waiters
    suspects = case.culprits or waiters or live
    involved = [*suspects, *waiters] if waiters else [*suspects, *live]
    stalled_s = min(
        [*(s.since_progress_s for s in suspects), max(w.since_progress_s for w in waiters)]
        if waiters
        else (one.since_progress_s for one in involved)
    )
    place = suspects[0].location
    doubling = (
        2.0 ** min(10, max(0, lessons.consecutive_hangs - 1))
        if place == lessons.last_hang_location
        else 1.0
    )
    short_s = max(policy.hang_timeout_s, LONGEST_PAUSE_FACTOR * lessons.longest_stall_s) * doubling
    text, excused = case.text, True
    if overdue := [one for one in involved if one.is_overdue]:
        left_s = 0.0
        text += f": {_format_stalled_ranks(overdue)} missed the deadline of the phase {overdue[0].phase!r}"
    elif phase := _excusing_phase(involved):
        left_s, text = math.inf, f"{text}, in the phase {phase!r}"
    elif any(one.is_starting for one in suspects):
        if not (lessons.has_progressed or waiters):
            text = f"{_format_stalled_ranks(suspects)} {_is_or_are(suspects)} still starting{_format_location(suspects)}, "
            text += "with no step or collective so far"
            ranks = _rank_numbers(case.culprits)
            return HangDiagnosis(
                ranks, text, place, stalled_s, math.inf, is_expected_pause=True, is_starting=True
            )
        left_s = policy.start_timeout_s * doubling - stalled_s
        text += ", during start-up"
    else:
        excused = False
        if finished := [one for one in involved if one.phase == PHASE_SAVING_LAST_STEP]:
            text += (
                f": {_format_stalled_ranks(finished)} left the training loop before the others, "
            )
            text += "so check that all ranks take the same number of steps"
        timeouts = [group.timeout_s for wait in case.wait_points for group in wait.groups.values()]
        if not timeouts and len(live) > 1:  # the default group's
            timeouts = [one.groups[0].timeout_s for one in involved if one.groups]
        # A rank with a transfer under way may still be computing.
        signs = [s.since_moved_s if case.is_conclusive else s.stuck_s for s in suspects]
        stuck_s = min([stalled_s, *(seconds for seconds in signs if seconds is not None)])
        # Without a peer, work is all the progress that there can be.
        left_s = max(min(timeouts), short_s) * doubling - stalled_s if timeouts else math.inf
        if is_over := all(one.is_exiting for one in suspects):
            left_s = min(left_s, max(_NO_GROUP_TIMEOUT_S, short_s) - stalled_s)
        is_urgent = waiters or case.is_conclusive or is_over
        if stuck_s >= min(stalled_s, STOPPED_RANK_TIMEOUT_S):
            left_s = min(
                left_s, (short_s if is_urgent else max(_NO_GROUP_TIMEOUT_S, short_s)) - stuck_s
            )
    # The waiters give up at their own timeout, and the fault is not theirs.
    for wait in case.wait_points:
        for one in wait.waiters:
            if group := wait.groups.get(one.rank):
                left_s = min(left_s, group.timeout_s - one.since_progress_s)
    return HangDiagnosis(
        _rank_numbers(case.culprits), text, place, stalled_s, left_s, excused, case.is_network_fault
    )


def _excusing_phase(involved: Sequence[StalledRank]) -> str | None:
    """Returns the name of a declared phase that suspends the hang timeout.

    The last save needs every rank. It cannot end while a rank that has not begun it waits in a
    collective, so in that case it excuses nothing.
    """
    phases = [one.phase for one in involved if one.phase is not None]
    if any(one.is_waiting and one.phase is None for one in involved):
        phases = [phase for phase in phases if phase != PHASE_SAVING_LAST_STEP]
    return phases[0] if phases else None


def _minority_ranks(values: Mapping[int, str]) -> list[int]:
    """The ranks that differ from a clear majority."""
    usual, count = Counter(values.values()).most_common(1)[0]
    return sorted(rank for rank in values if values[rank] != usual and 2 * count > len(values))


def _describe_state(ranks: Sequence[StalledRank]) -> str:
    first = ranks[0]
    if first.has_ended:
        return f"{_format_stalled_ranks(ranks)} exited"
    if first.unresponsive_s and not (first.is_stopped or first.is_exiting):
        state = "holding the GIL"
    else:
        state = (
            "blocked"
            if first.stuck_s >= min(first.since_progress_s, STOPPED_RANK_TIMEOUT_S)
            else "busy"
        )
    when = " after the end of the script" if first.is_exiting else ""
    return (
        f"{_format_stalled_ranks(ranks)} {_is_or_are(ranks)} {state}{_format_location(ranks)}{when}"
    )


def _describe_wait_point(wait: _WaitPoint) -> str:
    group = next(iter(wait.groups.values()), None)
    where = (
        group and f" in {group.operation}, collective {group.pending_seq_id} of group {group.name}"
    )
    return _describe_waiters(wait.waiters) + (where or _format_location(wait.waiters))


def _describe_waiters(ranks: Collection[StalledRank]) -> str:
    return f"{_format_stalled_ranks(ranks)} wait{'s' if len(ranks) == 1 else ''}"


def _format_location(ranks: Sequence[StalledRank]) -> str:
    return f" at {ranks[0].location}" if ranks[0].location else ""


def _is_or_are(ranks: Collection[StalledRank]) -> str:
    return "is" if len(ranks) == 1 else "are"


def _format_stalled_ranks(ranks: Iterable[StalledRank]) -> str:
    return format_ranks(_rank_numbers(ranks))


def _rank_numbers(ranks: Iterable[StalledRank]) -> list[int]:
    return sorted({one.rank for one in ranks})


def format_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MAX_RANKS_SHOWN} more" if len(ranks) > _MAX_RANKS_SHOWN else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MAX_RANKS_SHOWN]))}{more}"
