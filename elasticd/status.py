"""The document behind `elasticctl status --json`. What is unknown is None."""

from typing import Any

from elasticd.agent.core.node import Node
from elasticd.agent.core.record import Job, JobState, Member
from elasticd.agent.core.stock import Directive
from elasticd.agent.offload import unix_time

SCHEMA = 1


def status_of(name: str, node: Node, described: dict[str, Any]) -> dict[str, Any]:
    """`described` has what the nodes say of themselves, by name."""
    record, me = node.record, node.policy.me
    job = record.job if record else Job("")
    members = {me.name: Member(me)} | (record.by_name if record else {})
    state, reason = _state(node, job)
    steps = [described.get(n, {}).get("step") for n, member in members.items() if member.active]
    in_order = sorted(members.values(), key=lambda m: (not m.active, m.seat or 0, m.peer.name))
    return {
        "schema": SCHEMA,
        "job": {
            "name": name,
            "state": state.value,
            "reason": reason,
            "generation": job.generation,
            "world_size": job.size * node.policy.settings.nproc_per_node or None,
            "step": max((step for step in steps if isinstance(step, int)), default=None),
            "restarts": max(0, job.restarts),
            "goodput": None,
            "leader": record and record.leader.name,
            "suspect": job.suspect,
        },
        "checkpoint": _checkpoint(job, node.known.directive),
        "nodes": [_node(member, described.get(member.peer.name, {})) for member in in_order],
    }


def _checkpoint(job: Job, directive: Directive) -> dict[str, Any]:
    return {
        "memory_step": directive.newest and directive.newest.step,
        "replica_step": directive.safe and directive.safe.step,
        "durable_step": job.durable_step,
        "snapshot_every": directive.every,
        "directory": directive.series and directive.series.directory,
        "problem": job.save_problem,
        "resumed_from": job.resumed_from,
        "restored_from": job.restored_from,
    }


def _state(node: Node, job: Job) -> tuple[JobState, str]:
    trouble = node.membership.trouble(unix_time())
    if trouble is None or job.verdict:
        return job.state, job.reason
    if job.state is JobState.RUNNING and node.is_busy and node.attempt and not node.attempt.signal:
        return job.state, f"the workers are running, but: {trouble[1]}"
    return JobState.WAITING, trouble[1]


def _node(member: Member, described: dict[str, Any]) -> dict[str, Any]:
    described = {} if member.lost else described
    quarantine = member.quarantine and member.quarantine.reason
    if member.lost:
        state = "lost"
    elif member.quarantine:
        state = "quarantined"
    elif described.get("leaving"):
        state = "quarantined" if described.get("broken") else "draining"
    else:
        state = "active" if member.active else "spare"
    return {
        "name": member.peer.name,
        "state": state,
        "reason": member.lost or quarantine or described.get("leaving"),
        "node_rank": member.seat if member.active else None,
        "workers": described.get("workers", []) if member.active else [],
        "gpus": described.get("gpus"),
        "findings": described.get("findings", []),
        "kernel_log": described.get("kernel_log"),
        "snapshot_bytes": described.get("snapshot_bytes"),
        "restart": described.get("restart"),
    }
