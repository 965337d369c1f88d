"""Converts the time that leaving nodes have left into deadlines on the leader's clock.

A node reports a duration in each heartbeat, so no two hosts' clocks are compared.
"""

import math
from collections.abc import Sequence

from elasticd.agent.core.checkpointing.stop_timing import StopTiming
from elasticd.agent.core.controller.node_tracker import TrackedNode
from elasticd.agent.core.controller.proposal import Proposal

# Nodes that are signaled together have deadlines this close, and end the job together.
_SAME_DEADLINE_S = 2.0


def save_by(node: TrackedNode) -> float:
    """Returns when the node stops waiting for anything, or infinity if it has no deadline."""
    time_left_s = node.telemetry.time_left_s
    return math.inf if time_left_s is None else node.last_heartbeat_at + time_left_s


def stop_timing(nodes: Sequence[TrackedNode]) -> StopTiming | None:
    """Returns the timing of the node whose deadline is first, or None if no node has one."""
    first = min(nodes, key=save_by, default=None)
    if first is None or first.leaving_at is None or save_by(first) == math.inf:
        return None
    pace = first.telemetry.time_breakdown
    if pace is None:
        return StopTiming(first.leaving_at, save_by(first))
    step_ended_at = first.last_heartbeat_at - pace.pending_s
    return StopTiming(first.leaving_at, save_by(first), pace.step, step_ended_at, pace.step_s)


def is_out_of_time(proposal: Proposal, node: TrackedNode) -> bool:
    return not proposal.is_waiting(save_by(node), 0)


def is_job_out_of_time(proposal: Proposal) -> bool:
    """Returns True if a node's time is up, and no other node can stay to finish the save."""
    deadlines = [save_by(node.tracked) for node in proposal.reporting_nodes()]
    if not deadlines or proposal.is_waiting(min(deadlines), 0):
        return False
    return max(deadlines) <= proposal.now + _SAME_DEADLINE_S
