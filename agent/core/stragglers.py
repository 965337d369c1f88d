"""Collectives make every rank's step equally long, so the slow rank is the one that waits least."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from elasticd.agent.core.vitals import Pace

MIN_RATIO = 1.2
_MIN_GAP = 0.08  # as a share of the step
_MIN_ERRORS = 5  # standard errors


@dataclass(frozen=True)
class Straggler:
    rank: int
    outside: float
    usual: float  # the share of its peers

    @property
    def ratio(self) -> float:
        return self.outside / max(self.usual, 0.01)

    @property
    def speed_without(self) -> float:
        """How many times faster a step would be if it kept up."""
        return 1 / max(0.01, 1 - (self.outside - self.usual))


def stragglers(paces: Iterable[Pace]) -> list[Straggler]:
    """The slowest comes first."""
    teams = defaultdict(list)
    for pace in paces:
        for group in pace.groups:
            teams[pace.window, group].append(pace)
    found = {}
    for team in teams.values():
        by_share = sorted(team, key=lambda pace: pace.outside)
        median = by_share[(len(team) - 1) // 2]
        usual = median.outside
        usual_error = statistics.median_low(pace.error for pace in team)
        for pace in team:
            # Ranks save unequal parts of the state, so saving for longer is no sign of slowness.
            outside = pace.outside - max(0.0, pace.saving - median.saving)
            # Time without a CPU is a busy host's doing, and moves from rank to rank.
            gap = outside - pace.starved - usual
            noise = _MIN_ERRORS * math.hypot(pace.error, usual_error)
            if gap >= max(_MIN_GAP, (MIN_RATIO - 1) * usual, noise):
                found[pace.rank] = Straggler(pace.rank, outside, usual)
    return sorted(found.values(), key=lambda one: -one.ratio)
