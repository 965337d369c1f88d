"""Who holds the job up, and how long that may last. A false kill is worse than a late one."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from elasticd.agent.core.faults import HealthPolicy
from elasticd.agent.core.record import Lessons
from elasticd.agent.core.stopwatch import SAVING_LAST_STEP
from elasticd.agent.core.vitals import Group, Quiet

STOPPED_S = 3.0
PAUSES = 3  # a hang lasts longer than so many of the longest pause that the job came back from
_NO_GROUP_S = 1800.0
_RANKS_SHOWN = 8

Ranks = Mapping[int, Quiet]


@dataclass(frozen=True)
class Suspicion:
    ranks: list[int]  # empty if the evidence names nobody
    text: str
    place: str
    stalled_s: float
    left_s: float  # until it counts as a hang
    excused: bool = False  # so its length says nothing about the job's pauses
    network: bool = False
    stopped: bool = False
    starting: bool = False  # no rank has had a step or a collective yet, and none waits


@dataclass
class _Wait:
    """The ranks that wait at one point, and those that have not come to it."""

    waiters: list[Quiet] = field(default_factory=list)
    behind: set[int] = field(default_factory=set)
    groups: dict[int, Group] = field(default_factory=dict)  # by waiter, if the point is known


@dataclass(frozen=True)
class _Case:
    culprits: list[Quiet]
    waits: list[_Wait]
    text: str
    evident: bool  # waiting longer could tell no more
    network: bool = False

    @property
    def waiters(self) -> list[Quiet]:
        everyone = {one.rank: one for wait in self.waits for one in wait.waiters}
        return [everyone[r] for r in sorted(everyone.keys() - {c.rank for c in self.culprits})]


def suspect(quiet: Ranks, world: int, policy: HealthPolicy, lessons: Lessons) -> Suspicion | None:
    live = [one for one in quiet.values() if not one.ended]
    if not live:
        return None
    stalled_s = min(one.quiet_s for one in live)
    if debugged := [one for one in live if one.debugged]:
        text = f"a debugger holds {_name(debugged)}"
        return Suspicion(_numbers(debugged), text, "", stalled_s, math.inf, excused=True)
    stopped = [one for one in live if one.stopped]
    waiters = [one for one in live if one.waiting and not one.stopped]
    if stopped and waiters:
        text = f"{_name(stopped)} {_is(stopped)} stopped by SIGSTOP or a similar signal"
        text += f"{_at(stopped)}, and {_wait(waiters)}"
        stalled_s = min(max(s.silent_s for s in stopped), max(w.quiet_s for w in waiters))
        left_s = STOPPED_S - stalled_s
        return Suspicion(_numbers(stopped), text, "", stalled_s, left_s, True, stopped=True)
    if len(stopped) == len(live) and len(quiet) == world:
        return Suspicion([], "the workers are suspended", "", stalled_s, math.inf, excused=True)
    case = _of_waits(quiet, world) or _of_nobody_waiting(quiet, live, world)
    return _weigh(case, live, policy, lessons) if case else None


def _waits(quiet: Ranks, world: int) -> list[_Wait]:
    """Only those that no rank which is still making progress could end."""
    waits: dict[object, _Wait] = defaultdict(_Wait)
    for one in quiet.values():
        pending = [group for group in one.groups or () if group.pending is not None]
        for group in pending:
            wait = waits[group.name, group.members, group.pending]
            wait.waiters.append(one)
            wait.groups[one.rank] = group
        if one.waiting and not pending:  # in a receive, or in setting up: no recorder knows of it
            waits[None].waiters.append(one)
    for wait in waits.values():
        if point := next(iter(wait.groups.values()), None):
            members = (
                r for a, b, step in point.members for r in range(a, min(b, world), step or 1)
            )
            wait.behind = {rank for rank in members if not _has_entered(quiet.get(rank), point)}
        else:
            wait.behind = {r for r in range(world) if r not in quiet or not quiet[r].waiting}
    hopeful = set(range(world)) - quiet.keys()
    dead = list(waits.values())
    while alive := [wait for wait in dead if wait.behind & hopeful]:
        dead = [wait for wait in dead if not wait.behind & hopeful]
        hopeful.update(one.rank for wait in alive for one in wait.waiters)
    return dead


def _has_entered(one: Quiet | None, theirs: Group) -> bool:
    groups = (one.groups or ()) if one else ()
    return any(g.name == theirs.name and g.entered >= (theirs.pending or 0) for g in groups)


def _of_waits(quiet: Ranks, world: int) -> _Case | None:
    waits = _waits(quiet, world)
    if not waits:
        return None
    behind = [quiet[rank] for rank in sorted({rank for wait in waits for rank in wait.behind})]
    if roots := [one for one in behind if not one.waiting]:
        roots = [one for one in roots if not one.ended] or roots
        wait = next(wait for wait in waits if roots[0].rank in wait.behind)
        return _Case(roots, waits, f"{_describe(roots)}, and {_wait_in(wait)}", evident=False)
    if any(one.groups is None for wait in waits for one in wait.waiters):
        return None  # the next look will tell
    for wait in waits:
        operations = {rank: group.operation for rank, group in wait.groups.items()}
        if len(set(operations.values())) > 1:
            odd = [quiet[rank] for rank in _minority(operations) or sorted(operations)]
            usual = next(op for op in operations.values() if op != operations[odd[0].rank])
            text = f"{_name(odd[:1] if len(odd) == len(operations) else odd)} called "
            text += f"{operations[odd[0].rank]}{_at(odd)} where the others called {usual}"
            return _Case(odd, waits, text, evident=True)
    if behind:  # they wait for each other, and the smaller side is the one that has strayed
        wait = min((wait for wait in waits if wait.behind), key=lambda wait: len(wait.behind))
        fewest = [w.behind for w in waits if len(w.behind) == len(wait.behind)]
        odd = [quiet[rank] for rank in sorted(set().union(*fewest))]
        text = f"{_name(odd)} skipped a collective and went on to wait{_at(odd)}"
        return _Case(odd, waits, f"{text}, while {_wait_in(wait)}", evident=True)
    waiters = [one for wait in waits for one in wait.waiters]
    # On CUDA, a host enqueues what its GPU never starts. NCCL's waiting kernels keep a GPU busy.
    idle = [one for one in waiters if one.gpu_busy is False]
    if 0 < len(idle) < sum(bool(one.gpu_busy) for one in waiters):
        return _Case(idle, waits, f"all ranks wait, but the GPU of {_name(idle)} is idle", True)
    text = f"{_wait_in(waits[0])}, and no rank is behind: the network is the suspect"
    return _Case([], waits, text, evident=True, network=True)


def _of_nobody_waiting(quiet: Ranks, live: list[Quiet], world: int) -> _Case | None:
    is_over = len(quiet) == world and all(one.exiting for one in live)
    if odd := [one for one in live if one.overdue] or live * is_over:
        return _Case(odd, [], _describe(odd), evident=False)
    if len(quiet) < world or any(one.waiting for one in live):
        return None
    if len(live) < world or world == 1:
        odd = live
    else:
        odd = [quiet[rank] for rank in _minority({one.rank: one.place for one in live})]
    return _Case(odd, [], f"{_describe(odd or live)}, and no rank waits for another", False)


def _weigh(case: _Case, live: list[Quiet], policy: HealthPolicy, lessons: Lessons) -> Suspicion:
    waiters = case.waiters
    suspects = case.culprits or waiters or live
    involved = [*suspects, *waiters] if waiters else [*suspects, *live]
    stalled_s = min(
        [*(s.quiet_s for s in suspects), max(w.quiet_s for w in waiters)]
        if waiters
        else (one.quiet_s for one in involved)
    )
    place = suspects[0].place
    doubling = 2.0 ** min(10, max(0, lessons.verdicts - 1)) if place == lessons.place else 1.0
    short_s = max(policy.hang_timeout_s, PAUSES * lessons.longest_pause_s) * doubling
    text, excused = case.text, True
    if overdue := [one for one in involved if one.overdue]:
        left_s = 0.0
        text += f": {_name(overdue)} missed the deadline of the phase {overdue[0].phase!r}"
    elif phase := _excusing_phase(involved):
        left_s, text = math.inf, f"{text}, in the phase {phase!r}"
    elif any(one.starting for one in suspects):
        if not (lessons.has_progressed or waiters):
            text = f"{_name(suspects)} {_is(suspects)} still starting{_at(suspects)}, "
            text += "with no step or collective so far"
            ranks = _numbers(case.culprits)
            return Suspicion(ranks, text, place, stalled_s, math.inf, excused=True, starting=True)
        left_s = policy.start_timeout_s * doubling - stalled_s
        text += ", during start-up"
    else:
        excused = False
        if finished := [one for one in involved if one.phase == SAVING_LAST_STEP]:
            text += f": {_name(finished)} left the training loop before the others, "
            text += "so check that all ranks take the same number of steps"
        timeouts = [group.timeout_s for wait in case.waits for group in wait.groups.values()]
        if not timeouts and len(live) > 1:  # the default group's
            timeouts = [one.groups[0].timeout_s for one in involved if one.groups]
        # A rank with a transfer under way may still be computing.
        signs = [s.moved_s if case.evident else s.stuck_s for s in suspects]
        stuck_s = min([stalled_s, *(seconds for seconds in signs if seconds is not None)])
        # Without a peer, work is all the progress that there can be.
        left_s = max(min(timeouts), short_s) * doubling - stalled_s if timeouts else math.inf
        if is_over := all(one.exiting for one in suspects):
            left_s = min(left_s, max(_NO_GROUP_S, short_s) - stalled_s)
        is_urgent = waiters or case.evident or is_over
        if stuck_s >= min(stalled_s, STOPPED_S):
            left_s = min(left_s, (short_s if is_urgent else max(_NO_GROUP_S, short_s)) - stuck_s)
    # The waiters give up at their own timeout, and the fault is not theirs.
    for wait in case.waits:
        for one in wait.waiters:
            if group := wait.groups.get(one.rank):
                left_s = min(left_s, group.timeout_s - one.quiet_s)
    return Suspicion(_numbers(case.culprits), text, place, stalled_s, left_s, excused, case.network)


def _excusing_phase(involved: Sequence[Quiet]) -> str | None:
    """Returns the name of a declared phase that suspends the hang timeout.

    The last save needs every rank. It cannot end while a rank that has not begun it waits in a
    collective, so in that case it excuses nothing.
    """
    phases = [one.phase for one in involved if one.phase is not None]
    if any(one.waiting and one.phase is None for one in involved):
        phases = [phase for phase in phases if phase != SAVING_LAST_STEP]
    return phases[0] if phases else None


def _minority(values: Mapping[int, str]) -> list[int]:
    """The ranks that differ from a clear majority."""
    usual, count = Counter(values.values()).most_common(1)[0]
    return sorted(rank for rank in values if values[rank] != usual and 2 * count > len(values))


def _describe(ranks: Sequence[Quiet]) -> str:
    first = ranks[0]
    if first.ended:
        return f"{_name(ranks)} exited"
    if first.silent_s and not (first.stopped or first.exiting):
        state = "holding the GIL"
    else:
        state = "blocked" if first.stuck_s >= min(first.quiet_s, STOPPED_S) else "busy"
    when = " after the end of the script" if first.exiting else ""
    return f"{_name(ranks)} {_is(ranks)} {state}{_at(ranks)}{when}"


def _wait_in(wait: _Wait) -> str:
    group = next(iter(wait.groups.values()), None)
    where = group and f" in {group.operation}, collective {group.pending} of group {group.name}"
    return _wait(wait.waiters) + (where or _at(wait.waiters))


def _wait(ranks: Collection[Quiet]) -> str:
    return f"{_name(ranks)} wait{'s' if len(ranks) == 1 else ''}"


def _at(ranks: Sequence[Quiet]) -> str:
    return f" at {ranks[0].place}" if ranks[0].place else ""


def _is(ranks: Collection[Quiet]) -> str:
    return "is" if len(ranks) == 1 else "are"


def _name(ranks: Iterable[Quiet]) -> str:
    return name_ranks(_numbers(ranks))


def _numbers(ranks: Iterable[Quiet]) -> list[int]:
    return sorted({one.rank for one in ranks})


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"
