"""The document behind `elasticctl status --json`. What is unknown is None."""

from typing import Any

from elasticd import __version__
from elasticd.agent.core import directory_history
from elasticd.agent.core.goodput import Account
from elasticd.agent.core.node import Node
from elasticd.agent.core.record import Job, JobState, Member
from elasticd.agent.core.stock import Directive
from elasticd.agent.offload import unix_time

SCHEMA = 1


def status_of(
    name: str, node: Node, described: dict[str, Any], account: Account | None, rest: Job | None
) -> dict[str, Any]:
    """`described` has what the nodes say of themselves, by name. An idle node shows `rest`."""
    record, me = node.record, node.policy.me
    job = rest or (record.job if record else Job(""))
    account = account and account.until(unix_time())
    members = {me.name: Member(me)} | (record.by_name if record else {})
    state, reason = (job.state, job.reason) if rest else _state(node, job)
    steps = [described.get(n, {}).get("step") for n, member in members.items() if member.active]
    steps += [account.reached if rest else account.open.step] if account else []
    step = max((step for step in steps if isinstance(step, int)), default=None)
    step_s = account.open.step_s if account else None
    in_order = sorted(members.values(), key=lambda m: (not m.active, m.seat or 0, m.peer.name))
    return {
        "schema": SCHEMA,
        "job": {
            "name": name,
            "state": state.value,
            "reason": reason,
            "generation": job.generation,
            "world_size": job.size * node.policy.settings.nproc_per_node or None,
            "step": step,
            "step_seconds": step_s,
            "restarts": max(0, job.restarts),
            "goodput": account and account.goodput,
            "leader": record and record.leader.name,
            "suspect": job.suspect,
            "stopping": job.is_stop_requested and not job.verdict,
        },
        "checkpoint": _checkpoint(job, node.known.directive)
        | _risk(job, step, account, node.policy.surveys),
        "time": account and time_of(account),
        "daemon": {"node": me.name, "version": __version__, "config_problem": None},
        "nodes": [_node(member, described.get(member.peer.name, {})) for member in in_order],
    }


def time_of(account: Account) -> dict[str, Any]:
    return {
        "began_at": account.began_at,
        "doing": None if account.is_over else account.open.doing,
        "steps_known": account.knows_steps,
        "seconds": {category: round(spent_s, 3) for category, spent_s in account.seconds.items()},
    }


def headline(status: dict[str, Any]) -> str:
    job = status["job"]
    if job["state"] != "running":
        return f"{job['state']}: {job['reason']}"
    if job["suspect"]:
        return f"running, but without progress: {job['suspect']}"
    step = "" if job["step"] is None else f", step {job['step']}"
    goodput = "" if job["goodput"] is None else f", goodput {job['goodput']:.0%}"
    return f"running: generation {job['generation']}, world size {job['world_size']}{step}{goodput}"


def readiness(node: Node) -> str | None:
    """Why this node could not train now."""
    member = node.record.member(node.policy.me) if node.record else None
    if node.leaving:
        return f"this node is leaving: {node.leaving.reason}"
    if trouble := node.membership.trouble(unix_time()):
        return trouble[1]
    if member is None:
        return "this node has not joined yet"
    if member.quarantine:
        return f"this node is quarantined: {member.quarantine.reason}"
    return "the self-test is running" if node.condition and not node.condition.is_fit else None


def _risk(job: Job, step: int | None, account: Account | None, surveys: bool) -> dict[str, Any]:
    step_s = account.open.step_s if account else None
    steps = None if step is None else max(0, step - (job.durable_step or 0))
    seconds = None if steps is None or step_s is None else round(steps * step_s, 3)
    if steps is None and surveys and account and account.is_live:
        seconds = round(min(account.open.total_s, max(0, account.at - (job.saved_at or 0))), 3)
    return {"saved_at": job.saved_at, "unsaved_steps": steps, "unsaved_seconds": seconds}


def _checkpoint(job: Job, directive: Directive) -> dict[str, Any]:
    directory = directive.series.directory if directive.series else ""
    rescued = directory_history.find(job.lessons.directories, directory).rescued
    return {
        "memory_step": directive.newest and directive.newest.step,
        "replica_step": directive.safe and directive.safe.step,
        "durable_step": job.durable_step,
        "snapshot_every": directive.every,
        "directory": directory or None,
        "path": job.resume and job.resume.path,
        "problem": job.save_problem,
        "rescued": rescued and {"step": rescued.step, "directory": rescued.directory},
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
