"""Carries an operator's orders to the job, and waits until they have taken effect."""

import asyncio
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from elasticd.agent.core.events import Forced, Received
from elasticd.agent.core.messages import Order, Verb
from elasticd.agent.core.record import Job, Member, OperatorCommand, Record
from elasticd.agent.engine import Engine
from elasticd.agent.offload import unix_time
from elasticd.work_at_risk import work_at_risk

_PATIENCE_S = 8.0
_LOOK_S, _REPEAT_S = 0.02, 1.0


class Refused(Exception):
    pass


async def carry_out(engine: Engine, verb: Any, details: dict[str, Any]) -> dict[str, Any]:
    """Returns once the job has accepted it. Stopping or saving may take longer."""
    if verb == "force":
        return _force(engine)
    if verb not in get_args(Verb) or verb == "rescue":
        raise Refused(f"there is no order {verb}")
    record, me = engine.node.record, engine.node.policy.me
    if record is None:
        raise Refused("this node has not joined a job yet")
    force = details.get("force") is True
    if record.job.ending and not (verb == "checkpoint" or (verb == "stop" and force)):
        raise Refused(f"the job is ending: {record.job.reason}")
    name = str(details.get("node") or me.name)
    if name not in record.by_name:
        near = get_close_matches(name, record.by_name, n=1)
        mend = f"did you mean {near[0]}?" if near else "see elasticctl status"
        raise Refused(f"the job has no node {name}: {mend}")
    reason = str(details.get("reason") or f"`elasticctl {verb}` on {me.name}")[:1000]
    order = Order(me, verb, name, reason, record.job.generation, force)
    if objection := _objection(engine, order, record):
        raise Refused(objection)
    if verb == "checkpoint":
        return await _checkpoint(engine, order, details.get("to"))
    if _stops_workers(order, record) and not force:
        await _refuse_to_lose_work(engine, order, record.job)
    await _insist(engine, order, lambda now: _has_happened(order, record, now))
    return {"order": verb, "node": name, "generation": record.job.generation}


async def _checkpoint(engine: Engine, order: Order, directory: object) -> dict[str, Any]:
    step = await _current_step(engine) or 0
    if not directory:
        engine.emit(Received(order))
        return {"order": order.verb, "step": step}
    series = engine.node.known.directive.series
    if series is None or not series.directory:
        raise Refused("only a Checkpointer's snapshots can be saved to another directory")
    try:
        await engine.rescuer.rescue_to(Path(str(directory)), step)
    except OSError as error:
        cause = error.strerror or error
        raise Refused(f"cannot save in {directory} ({cause}): choose another directory") from None
    return {"order": order.verb, "step": step, "directory": str(directory)}


def _stops_workers(order: Order, record: Record) -> bool:
    if order.verb in ("drain", "quarantine"):
        return record.by_name[order.node].active
    return order.verb in ("stop", "pause", "restart")


async def _refuse_to_lose_work(engine: Engine, order: Order, job: Job) -> None:
    series = engine.node.known.directive.series
    if at_risk := work_at_risk(job, series, await _current_step(engine)):
        raise Refused(
            f"this would lose {at_risk}: the job has no open Checkpointer or callback, so elasticd "
            f"cannot make it save first. To {order.verb} anyway, add --force"
        )


async def _current_step(engine: Engine) -> int | None:
    steps = [node.get("step") for node in (await engine.inquiry.all_nodes()).values()]
    return max((step for step in steps if step is not None), default=None)


def _objection(engine: Engine, order: Order, record: Record) -> str | None:
    job, member = record.job, record.by_name[order.node]
    match order.verb:
        case "release" if not member.quarantine:
            return f"node {order.node} is not quarantined"
        case "drain" if member.lost:
            return f"node {order.node} is lost"
        case "pause" | "resume" | "restart" if job.is_stop_requested:
            return "the job is stopping"
        case "resume" if not job.paused:
            return "the job is not paused"
        case "restart" if not job.live:
            return f"no workers are running: the job is {job.state.value}"
        case "checkpoint" if engine.node.known.directive.series is None:
            return "the job has no Checkpointer or callback, or has not got to it yet"
    return None


def _has_happened(order: Order, before: Record, record: Record) -> bool:
    job: Job = record.job
    member: Member | None = record.by_name.get(order.node)
    last = before.entries[-1].number if before.entries else 0
    news = [entry for entry in record.entries if entry.number > last]
    has_command = job.command == OperatorCommand(order.verb, order.reason, order.force)
    match order.verb:
        case "quarantine":
            return bool(member and member.quarantine and member.quarantine.reason == order.reason)
        case "release":  # a fault that is still there brings a new quarantine at once
            return any(e.type == "released" and e.details["node"] == order.node for e in news)
        case "drain":
            return member is None or member.draining is not None
        case "stop":
            is_pending = has_command or (job.is_stop_requested and not order.force)
            return is_pending or any(entry.type == "stop_refused" for entry in news)
        case "restart":
            return has_command or job.generation > order.generation
        case "pause":
            return has_command and job.paused
    return not job.paused


def _force(engine: Engine) -> dict[str, Any]:
    if not engine.spec.cluster.is_embedded:
        raise Refused("only a c10d or static job needs a majority: there is nothing to force")
    if engine.node.membership.trouble(unix_time()) is None:
        raise Refused("the job has a leader: there is nothing to force")
    if engine.node.record is None:
        raise Refused("this node knows of no job yet: force a node that was in it")
    engine.emit(Forced())
    return {"order": "force", "node": engine.node.policy.me.name}


async def _insist(engine: Engine, order: Order, is_done: Callable[[Record], bool]) -> None:
    began = repeat_at = unix_time()
    while not (engine.node.record and is_done(engine.node.record)):
        if (now := unix_time()) > began + _PATIENCE_S:
            trouble = engine.node.membership.trouble(now)
            why = trouble[1] if trouble else "the leader has not answered"
            raise Refused(f"the order has not taken effect ({why}): it may yet, so see the status")
        if now >= repeat_at:
            repeat_at = now + _REPEAT_S
            engine.emit(Received(order))
        await asyncio.sleep(_LOOK_S)
