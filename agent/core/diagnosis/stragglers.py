"""Finds ranks that are slower than their peers.

Collectives make every rank's step equally long, so step times show nothing. The slow rank is the
one with the highest busy share: the share of its time that it spends outside collectives.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from elasticd.agent.core.model.telemetry import BusyShare

# A straggler's busy share exceeds the median of its peers by all three of these.
MIN_RATIO = 1.2
_MIN_GAP = 0.08  # as a share of the step
_MIN_STANDARD_ERRORS = 5


class Straggler(Struct, frozen=True):
    rank: int
    busy_share: float
    peer_busy_share: float  # the median of its process group

    @property
    def ratio(self) -> float:
        return self.busy_share / max(self.peer_busy_share, 0.01)

    @property
    def potential_speedup(self) -> float:
        """How many times faster a step would be if this rank kept up with its peers."""
        return 1 / max(0.01, 1 - (self.busy_share - self.peer_busy_share))


def find_stragglers(busy_shares: Iterable[BusyShare]) -> list[Straggler]:
    """Returns the stragglers, slowest first. Ranks are compared within each process group."""
    by_window_and_group = defaultdict(list)
    for busy in busy_shares:
        for group in busy.groups:
            by_window_and_group[busy.window, group].append(busy)
    stragglers = {}
    for peers in by_window_and_group.values():
        median = sorted(peers, key=lambda busy: busy.share)[(len(peers) - 1) // 2]
        median_error = statistics.median_low(busy.standard_error for busy in peers)
        for busy in peers:
            # Shards differ in size, so extra time spent on saving is not slowness.
            share = busy.share - max(0.0, busy.saving_share - median.saving_share)
            # Waiting for a CPU is caused by a busy host, and moves from rank to rank.
            gap = share - busy.cpu_wait_share - median.share
            noise = _MIN_STANDARD_ERRORS * math.hypot(busy.standard_error, median_error)
            if gap >= max(_MIN_GAP, (MIN_RATIO - 1) * median.share, noise):
                stragglers[busy.rank] = Straggler(busy.rank, share, median.share)
    return sorted(stragglers.values(), key=lambda straggler: -straggler.ratio)
