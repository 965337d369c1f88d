"""Finds the ranks that hold up a stalled job. `hangs.py` decides whether the stall is a hang.

The culprit is a rank that has not entered the collective in which the others wait. The flight
recorder tells which collective each rank has entered in each of its process groups.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from elasticd.agent.core.diagnosis.rank_text import at_location, name_ranks, ranks_are, ranks_wait
from elasticd.agent.core.model.telemetry import ProcessGroupState, StalledRank

# A rank counts as blocked, rather than busy, once it has done no work for this long.
_BLOCKED_AFTER_S = 3.0

StalledRanks = Mapping[int, StalledRank]


class WaitPoint(Struct):
    """One collective: the ranks that wait in it, and those that have not entered it."""

    waiters: list[StalledRank] = field(default_factory=list)
    behind: set[int] = field(default_factory=set)
    # By waiting rank. Empty if the wait is not in the flight recorder.
    groups: dict[int, ProcessGroupState] = field(default_factory=dict)


class HangEvidence(Struct, frozen=True):
    culprits: list[StalledRank]  # empty if the evidence points to no rank
    wait_points: list[WaitPoint]
    text: str
    is_conclusive: bool = False  # the ranks are deadlocked, whether or not they use the CPU
    is_network_fault: bool = False

    @property
    def waiters(self) -> list[StalledRank]:
        """The waiting ranks that are not culprits."""
        by_rank = {waiter.rank: waiter for point in self.wait_points for waiter in point.waiters}
        culprits = {culprit.rank for culprit in self.culprits}
        return [by_rank[rank] for rank in sorted(by_rank.keys() - culprits)]


def find_culprits(stalled: StalledRanks, world_size: int) -> HangEvidence | None:
    """Returns None if the job can still make progress, or if the evidence is incomplete."""
    return _evidence_from_waits(stalled, world_size) or _evidence_without_waits(stalled, world_size)


def is_blocked(stuck_s: float, stalled_s: float) -> bool:
    """Returns True if a rank has done no work for a few seconds, or since its stall began."""
    return stuck_s >= min(stalled_s, _BLOCKED_AFTER_S)


def _find_wait_points(stalled: StalledRanks, world_size: int) -> list[WaitPoint]:
    points: dict[object, WaitPoint] = defaultdict(WaitPoint)
    for state in stalled.values():
        pending = [group for group in state.groups or () if group.pending_seq_id is not None]
        for group in pending:
            point = points[group.name, group.members, group.pending_seq_id]
            point.waiters.append(state)
            point.groups[state.rank] = group
        if state.is_waiting and not pending:
            # The flight recorder shows neither a receive nor the creation of a process group.
            points[None].waiters.append(state)
    for point in points.values():
        point.behind = _ranks_behind(point, stalled, world_size)
    return list(points.values())


def _ranks_behind(point: WaitPoint, stalled: StalledRanks, world_size: int) -> set[int]:
    group = next(iter(point.groups.values()), None)
    if group is None:
        waiting = {rank for rank, state in stalled.items() if state.is_waiting}
        return set(range(world_size)) - waiting
    return {
        rank
        for start, stop, step in group.members
        for rank in range(start, min(stop, world_size), step or 1)
        if not _has_entered(stalled.get(rank), group)
    }


def _has_entered(state: StalledRank | None, awaited: ProcessGroupState) -> bool:
    if state is None or state.groups is None:
        return False
    seq_id = awaited.pending_seq_id or 0
    return any(group.name == awaited.name and group.last_seq_id >= seq_id for group in state.groups)


def _blocked_wait_points(stalled: StalledRanks, world_size: int) -> list[WaitPoint]:
    """Returns the wait points that depend on no running rank, directly or through other waits."""
    blocked = _find_wait_points(stalled, world_size)
    can_proceed = set(range(world_size)) - stalled.keys()
    while released := [point for point in blocked if point.behind & can_proceed]:
        blocked = [point for point in blocked if not point.behind & can_proceed]
        can_proceed.update(waiter.rank for point in released for waiter in point.waiters)
    return blocked


def _evidence_from_waits(stalled: StalledRanks, world_size: int) -> HangEvidence | None:
    points = _blocked_wait_points(stalled, world_size)
    if not points:
        return None
    behind = [stalled[rank] for rank in sorted({rank for point in points for rank in point.behind})]
    if not_waiting := [state for state in behind if not state.is_waiting]:
        culprits = [state for state in not_waiting if not state.has_ended] or not_waiting
        point = next(point for point in points if culprits[0].rank in point.behind)
        text = f"{_describe_state(culprits)}, and {_describe_wait_point(point)}"
        return HangEvidence(culprits, points, text)
    if any(waiter.groups is None for point in points for waiter in point.waiters):
        return None  # a flight recorder has not been read yet
    if mismatch := _mismatched_collective(stalled, points):
        return mismatch
    return _skipped_collective(stalled, points) if behind else _all_ranks_entered(points)


def _mismatched_collective(stalled: StalledRanks, points: list[WaitPoint]) -> HangEvidence | None:
    for point in points:
        operations = {rank: group.operation for rank, group in point.groups.items()}
        if len(set(operations.values())) <= 1:
            continue
        minority = _minority_ranks(operations)
        culprits = [stalled[rank] for rank in minority or sorted(operations)]
        named = culprits if minority else culprits[:1]
        called = operations[culprits[0].rank]
        expected = next(operation for operation in operations.values() if operation != called)
        text = (
            f"{name_ranks(named)} called {called}{at_location(culprits)} where the others called "
            f"{expected}"
        )
        return HangEvidence(culprits, points, text, is_conclusive=True)
    return None


def _skipped_collective(stalled: StalledRanks, points: list[WaitPoint]) -> HangEvidence:
    """Blames the smaller side, when two sets of ranks wait for each other."""
    point = min((point for point in points if point.behind), key=lambda point: len(point.behind))
    smallest_sides = [other.behind for other in points if len(other.behind) == len(point.behind)]
    culprits = [stalled[rank] for rank in sorted(set().union(*smallest_sides))]
    text = (
        f"{name_ranks(culprits)} skipped a collective and went on to wait{at_location(culprits)}, "
        f"while {_describe_wait_point(point)}"
    )
    return HangEvidence(culprits, points, text, is_conclusive=True)


def _all_ranks_entered(points: list[WaitPoint]) -> HangEvidence:
    """Blames an idle GPU or else the network, when no rank is behind."""
    waiters = [waiter for point in points for waiter in point.waiters]
    # On CUDA, a host enqueues collectives that a stuck GPU never starts. A GPU that really waits in
    # a collective is busy, because NCCL's kernels spin.
    idle = [waiter for waiter in waiters if waiter.gpu_busy is False]
    busy = [waiter for waiter in waiters if waiter.gpu_busy]
    if 0 < len(idle) < len(busy):
        text = f"all ranks wait, but the GPU of {name_ranks(idle)} is idle"
        return HangEvidence(idle, points, text, is_conclusive=True)
    text = f"{_describe_wait_point(points[0])}, and no rank is behind: check the network"
    return HangEvidence([], points, text, is_conclusive=True, is_network_fault=True)


def _evidence_without_waits(stalled: StalledRanks, world_size: int) -> HangEvidence | None:
    live = [state for state in stalled.values() if not state.has_ended]
    all_are_stalled = len(stalled) == world_size
    if overdue := [state for state in live if state.is_overdue]:
        return HangEvidence(overdue, [], _describe_state(overdue))
    if all_are_stalled and all(state.is_exiting for state in live):
        return HangEvidence(live, [], _describe_state(live))
    if len(stalled) < world_size or any(state.is_waiting for state in live):
        return None
    if len(live) < world_size or world_size == 1:
        culprits = live
    else:
        locations = {state.rank: state.location for state in live}
        culprits = [stalled[rank] for rank in _minority_ranks(locations)]
    text = f"{_describe_state(culprits or live)}, and no rank waits for another"
    return HangEvidence(culprits, [], text)


def _minority_ranks(values: Mapping[int, str]) -> list[int]:
    """Returns the ranks whose value differs from the majority's, or none without a majority."""
    commonest, count = Counter(values.values()).most_common(1)[0]
    if 2 * count <= len(values):
        return []
    return sorted(rank for rank, value in values.items() if value != commonest)


def _describe_state(ranks: Sequence[StalledRank]) -> str:
    first = ranks[0]
    if first.has_ended:
        return f"{name_ranks(ranks)} exited"
    if first.unresponsive_s and not (first.is_stopped or first.is_exiting):
        activity = "holding the GIL"
    elif is_blocked(first.stuck_s, first.since_progress_s):
        activity = "blocked"
    else:
        activity = "busy"
    when = " after the end of the script" if first.is_exiting else ""
    return f"{ranks_are(ranks)} {activity}{at_location(ranks)}{when}"


def _describe_wait_point(point: WaitPoint) -> str:
    group = next(iter(point.groups.values()), None)
    if group is None:
        return ranks_wait(point.waiters) + at_location(point.waiters)
    return (
        f"{ranks_wait(point.waiters)} in {group.operation}, collective {group.pending_seq_id} of "
        f"group {group.name}"
    )
