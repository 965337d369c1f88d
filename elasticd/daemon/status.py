"""The document behind `elasticctl status --json`. What is unknown is None."""

from typing import Any

from elasticd import __version__
from elasticd.agent.aio import unix_time
from elasticd.agent.core.model import directory_history
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.job import Job, JobState
from elasticd.agent.core.model.snapshots import SnapshotPlan
from elasticd.agent.core.node import Node
from elasticd.state.goodput_history import summarize_time

SCHEMA = 1


def build_status(
    name: str, node: Node, described: dict[str, Any], account: GoodputStats | None, rest: Job | None
) -> dict[str, Any]:
    """`described` has what the nodes say of themselves, by name. An idle node shows `rest`."""
    record, me = node.cluster_state, node.policy.me
    job = rest or (record.job if record else Job(""))
    account = account and account.advanced_to(unix_time())
    members = {me.name: ClusterMember(me)} | (record.members_by_name if record else {})
    state, reason = (job.state, job.reason) if rest else _job_state(node, job)
    steps = [described.get(n, {}).get("step") for n, member in members.items() if member.active]
    steps += [account.highest_past_step if rest else account.current.step] if account else []
    step = max((step for step in steps if isinstance(step, int)), default=None)
    step_s = account.current.step_s if account else None
    in_order = sorted(members.values(), key=lambda m: (not m.active, m.node_rank or 0, m.peer.name))
    return {
        "schema": SCHEMA,
        "job": {
            "name": name,
            "state": state.value,
            "reason": reason,
            "generation": job.generation,
            "world_size": job.node_count * node.policy.settings.nproc_per_node or None,
            "step": step,
            "step_seconds": step_s,
            "restarts": max(0, job.restarts),
            "goodput": account and account.ratio,
            "leader": record and record.leader.name,
            "suspect": job.suspected_hang,
            "stopping": job.is_stop_requested and not job.result,
        },
        "checkpoint": _checkpoint_status(job, node.consensus_state.snapshot_plan)
        | _unsaved_work_status(job, step, account, node.policy.scans_checkpoints),
        "time": account and summarize_time(account),
        "daemon": {"node": me.name, "version": __version__, "config_problem": None},
        "nodes": [_node_status(member, described.get(member.peer.name, {})) for member in in_order],
    }


def format_status_line(status: dict[str, Any]) -> str:
    job = status["job"]
    if job["state"] != "running":
        return f"{job['state']}: {job['reason']}"
    if job["suspect"]:
        return f"running, but without progress: {job['suspect']}"
    step = "" if job["step"] is None else f", step {job['step']}"
    goodput = "" if job["goodput"] is None else f", goodput {job['goodput']:.0%}"
    return f"running: generation {job['generation']}, world size {job['world_size']}{step}{goodput}"


def not_ready_reason(node: Node) -> str | None:
    """Why this node could not train now."""
    member = node.cluster_state.find_member(node.policy.me) if node.cluster_state else None
    if node.leave_result:
        return f"this node is leaving: {node.leave_result.reason}"
    if trouble := node.consensus.commit_problem(unix_time()):
        return trouble[1]
    if member is None:
        return "this node has not joined yet"
    if member.quarantine:
        return f"this node is quarantined: {member.quarantine.reason}"
    return (
        "the self-test is running" if node.health and not node.health.has_passed_self_test else None
    )


def _unsaved_work_status(
    job: Job, step: int | None, account: GoodputStats | None, surveys: bool
) -> dict[str, Any]:
    step_s = account.current.step_s if account else None
    steps = None if step is None else max(0, step - (job.durable_step or 0))
    seconds = None if steps is None or step_s is None else round(steps * step_s, 3)
    if steps is None and surveys and account and account.is_live:
        seconds = round(
            min(account.current.total_s, max(0, account.updated_at - (job.saved_at or 0))), 3
        )
    return {"saved_at": job.saved_at, "unsaved_steps": steps, "unsaved_seconds": seconds}


def _checkpoint_status(job: Job, directive: SnapshotPlan) -> dict[str, Any]:
    directory = directive.checkpointer.directory if directive.checkpointer else ""
    rescued = directory_history.find(job.history.directories, directory).rescued
    return {
        "memory_step": directive.newest_complete and directive.newest_complete.step,
        "replica_step": directive.newest_replicated and directive.newest_replicated.step,
        "durable_step": job.durable_step,
        "snapshot_every": directive.snapshot_every,
        "directory": directory or None,
        "path": job.external_checkpoint and job.external_checkpoint.path,
        "problem": job.save_problem,
        "rescued": rescued and {"step": rescued.step, "directory": rescued.directory},
        "resumed_from": job.resumed_from,
        "restored_from": job.restored_from,
    }


def _job_state(node: Node, job: Job) -> tuple[JobState, str]:
    trouble = node.consensus.commit_problem(unix_time())
    if trouble is None or job.result:
        return job.state, job.reason
    if (
        job.state is JobState.RUNNING
        and node.has_processes
        and node.worker_group
        and not node.worker_group.stop_signal
    ):
        return job.state, f"the workers are running, but: {trouble[1]}"
    return JobState.WAITING, trouble[1]


def _node_status(member: ClusterMember, described: dict[str, Any]) -> dict[str, Any]:
    described = {} if member.lost_reason else described
    quarantine = member.quarantine and member.quarantine.reason
    if member.lost_reason:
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
        "reason": member.lost_reason or quarantine or described.get("leaving"),
        "node_rank": member.node_rank if member.active else None,
        "workers": described.get("workers", []) if member.active else [],
        "gpus": described.get("gpus"),
        "findings": described.get("findings", []),
        "kernel_log": described.get("kernel_log"),
        "snapshot_bytes": described.get("snapshot_bytes"),
        "restart": described.get("restart"),
    }
