"""Collectives make every rank's step equally long, so the slow rank is the one that waits least."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from elasticd.agent.core.model.telemetry import BusyShare

MIN_RATIO = 1.2
_MIN_GAP = 0.08  # as a share of the step
_MIN_STANDARD_ERRORS = 5  # standard errors


class Straggler(Struct, frozen=True):
    rank: int
    busy_share: float
    peer_busy_share: float  # the share of its peers

    @property
    def ratio(self) -> float:
        return self.busy_share / max(self.peer_busy_share, 0.01)

    @property
    def potential_speedup(self) -> float:
        """How many times faster a step would be if it kept up."""
        return 1 / max(0.01, 1 - (self.busy_share - self.peer_busy_share))


def find_stragglers(paces: Iterable[BusyShare]) -> list[Straggler]:
    """The slowest comes first."""
    teams = defaultdict(list)
    for pace in paces:
        for group in pace.groups:
            teams[pace.window, group].append(pace)
    found = {}
    for team in teams.values():
        by_share = sorted(team, key=lambda pace: pace.share)
        median = by_share[(len(team) - 1) // 2]
        usual = median.share
        usual_error = statistics.median_low(pace.standard_error for pace in team)
        for pace in team:
            # Ranks save unequal parts of the state, so saving for longer is no sign of slowness.
            outside = pace.share - max(0.0, pace.saving_share - median.saving_share)
            # Time without a CPU is a busy host's doing, and moves from rank to rank.
            gap = outside - pace.cpu_wait_share - usual
            noise = _MIN_STANDARD_ERRORS * math.hypot(pace.standard_error, usual_error)
            if gap >= max(_MIN_GAP, (MIN_RATIO - 1) * usual, noise):
                found[pace.rank] = Straggler(pace.rank, outside, usual)
    return sorted(found.values(), key=lambda one: -one.ratio)
