"""Carries an operator's orders to the job, and waits until they have taken effect."""

import asyncio
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from elasticd.agent.aio import unix_time
from elasticd.agent.core.events import MessageReceived, QuorumForced
from elasticd.agent.core.messages import CommandName, CommandRequest
from elasticd.agent.core.model.cluster_state import ClusterMember, ClusterState
from elasticd.agent.core.model.job import Job, JobState, OperatorCommand
from elasticd.agent.core.model.snapshots import CheckpointerInfo
from elasticd.agent.elastic_agent import ElasticAgent
from elasticd.text import format_time

_ACCEPT_TIMEOUT_S = 8.0
_POLL_INTERVAL_S, _RESEND_INTERVAL_S = 0.02, 1.0


class CommandRejected(Exception):
    pass


async def execute_command(
    engine: ElasticAgent, verb: Any, details: dict[str, Any]
) -> dict[str, Any]:
    """Returns once the job has accepted it. Stopping or saving may take longer."""
    if verb == "force":
        return _force_quorum(engine)
    if verb not in get_args(CommandName) or verb == "rescue":
        raise CommandRejected(f"there is no order {verb}")
    record, me = engine.node.cluster_state, engine.node.policy.me
    if record is None:
        raise CommandRejected("this node has not joined a job yet")
    force = details.get("force") is True
    if record.job.pending_result and not (verb == "checkpoint" or (verb == "stop" and force)):
        raise CommandRejected(f"the job is ending: {record.job.reason}")
    name = str(details.get("node") or me.name)
    if name not in record.members_by_name:
        near = get_close_matches(name, record.members_by_name, n=1)
        mend = f"did you mean {near[0]}?" if near else "see elasticctl status"
        raise CommandRejected(f"the job has no node {name}: {mend}")
    reason = str(details.get("reason") or f"`elasticctl {verb}` on {me.name}")[:1000]
    order = CommandRequest(me, verb, name, reason, record.job.generation, force)
    if objection := _rejection_reason(engine, order, record):
        raise CommandRejected(objection)
    if verb == "checkpoint":
        return await _request_checkpoint(engine, order, details.get("to"))
    if _stops_workers(order, record) and not force:
        await _reject_if_work_at_risk(engine, order, record.job)
    await _send_until_accepted(engine, order, lambda now: _has_taken_effect(order, record, now))
    return {"order": verb, "node": name, "generation": record.job.generation}


async def _request_checkpoint(
    engine: ElasticAgent, order: CommandRequest, directory: object
) -> dict[str, Any]:
    step = await _current_step(engine) or 0
    if not directory:
        engine.emit(MessageReceived(order))
        return {"order": order.command, "step": step}
    series = engine.node.consensus_state.snapshot_plan.checkpointer
    if series is None or not series.directory:
        raise CommandRejected("only a Checkpointer's snapshots can be saved to another directory")
    try:
        await engine.rescuer.rescue_to(Path(str(directory)), step)
    except OSError as error:
        cause = error.strerror or error
        raise CommandRejected(
            f"cannot save in {directory} ({cause}): choose another directory"
        ) from None
    return {"order": order.command, "step": step, "directory": str(directory)}


def _stops_workers(order: CommandRequest, record: ClusterState) -> bool:
    if order.command in ("drain", "quarantine"):
        return record.members_by_name[order.node].active
    return order.command in ("stop", "pause", "restart")


async def _reject_if_work_at_risk(engine: ElasticAgent, order: CommandRequest, job: Job) -> None:
    series = engine.node.consensus_state.snapshot_plan.checkpointer
    if at_risk := describe_work_at_risk(job, series, await _current_step(engine)):
        raise CommandRejected(
            f"this would lose {at_risk}: the job has no open Checkpointer or callback, so elasticd "
            f"cannot make it save first. To {order.command} anyway, add --force"
        )


async def _current_step(engine: ElasticAgent) -> int | None:
    steps = [node.get("step") for node in (await engine.queries.describe_all_nodes()).values()]
    return max((step for step in steps if step is not None), default=None)


def _rejection_reason(
    engine: ElasticAgent, order: CommandRequest, record: ClusterState
) -> str | None:
    job, member = record.job, record.members_by_name[order.node]
    match order.command:
        case "release" if not member.quarantine:
            return f"node {order.node} is not quarantined"
        case "drain" if member.lost_reason:
            return f"node {order.node} is lost"
        case "pause" | "resume" | "restart" if job.is_stop_requested:
            return "the job is stopping"
        case "resume" if not job.paused:
            return "the job is not paused"
        case "restart" if not job.live:
            return f"no workers are running: the job is {job.state.value}"
        case "checkpoint" if engine.node.consensus_state.snapshot_plan.checkpointer is None:
            return "the job has no Checkpointer or callback, or has not got to it yet"
    return None


def _has_taken_effect(order: CommandRequest, before: ClusterState, record: ClusterState) -> bool:
    job: Job = record.job
    member: ClusterMember | None = record.members_by_name.get(order.node)
    last = before.events[-1].number if before.events else 0
    news = [entry for entry in record.events if entry.number > last]
    has_command = job.command == OperatorCommand(order.command, order.reason, order.force)
    match order.command:
        case "quarantine":
            return bool(member and member.quarantine and member.quarantine.reason == order.reason)
        case "release":  # a fault that is still there brings a new quarantine at once
            return any(e.type == "released" and e.details["node"] == order.node for e in news)
        case "drain":
            return member is None or member.drain_reason is not None
        case "stop":
            is_pending = has_command or (job.is_stop_requested and not order.force)
            return is_pending or any(entry.type == "stop_refused" for entry in news)
        case "restart":
            return has_command or job.generation > order.generation
        case "pause":
            return has_command and job.paused
    return not job.paused


def _force_quorum(engine: ElasticAgent) -> dict[str, Any]:
    if not engine.spec.rendezvous.has_embedded_backend:
        raise CommandRejected(
            "only a c10d or static job needs a majority: there is nothing to force"
        )
    if engine.node.consensus.commit_problem(unix_time()) is None:
        raise CommandRejected("the job has a leader: there is nothing to force")
    if engine.node.cluster_state is None:
        raise CommandRejected("this node knows of no job yet: force a node that was in it")
    engine.emit(QuorumForced())
    return {"order": "force", "node": engine.node.policy.me.name}


async def _send_until_accepted(
    engine: ElasticAgent, order: CommandRequest, is_done: Callable[[ClusterState], bool]
) -> None:
    began = repeat_at = unix_time()
    while not (engine.node.cluster_state and is_done(engine.node.cluster_state)):
        if (now := unix_time()) > began + _ACCEPT_TIMEOUT_S:
            trouble = engine.node.consensus.commit_problem(now)
            why = trouble[1] if trouble else "the leader has not answered"
            raise CommandRejected(
                f"the order has not taken effect ({why}): it may yet, so see the status"
            )
        if now >= repeat_at:
            repeat_at = now + _RESEND_INTERVAL_S
            engine.emit(MessageReceived(order))
        await asyncio.sleep(_POLL_INTERVAL_S)


def describe_work_at_risk(
    job: Job, series: CheckpointerInfo | None, step: int | None
) -> str | None:
    """Describes what would be lost, if anything. `step` is the last one that a rank has done."""
    if not job.live or job.state is not JobState.RUNNING:
        return None
    if series and series.generation == job.generation:
        return None  # a Checkpointer or a Progress saves on request
    if job.history.has_steps:
        if job.resumed_from is None or step is None or step <= job.resumed_from:
            return None  # this generation is still starting
        return f"the steps since its last checkpoint, up to step {step}"
    if job.external_checkpoint:
        step_text = (
            "" if job.external_checkpoint.step is None else f"step {job.external_checkpoint.step}, "
        )
        return f"the work since {job.external_checkpoint.path} ({step_text}saved {format_time(job.external_checkpoint.at)})"
    return "whatever the script has not saved itself"
