"""Carries an operator's orders to the job, and waits until they have taken effect."""

import asyncio
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from elasticd.agent.core.events import Forced, Received
from elasticd.agent.core.messages import Order
from elasticd.agent.core.record import Record
from elasticd.agent.engine import Engine
from elasticd.agent.offload import unix_time

_PATIENCE_S = 8.0
_LOOK_S, _REPEAT_S = 0.02, 1.0


class Refused(Exception):
    pass


async def carry_out(engine: Engine, verb: str, order: dict[str, Any]) -> dict[str, Any]:
    if verb == "force":
        return _force(engine)
    record, me = engine.node.record, engine.node.policy.me
    if record is None:
        raise Refused("this node has not joined a job yet")
    name, reason = str(order.get("node") or me.name), str(order.get("reason") or "")[:1000]
    if name not in record.by_name:
        near = get_close_matches(name, record.by_name, n=1)
        mend = f"did you mean {near[0]}?" if near else "see elasticctl status"
        raise Refused(f"the job has no node {name}: {mend}")

    def quarantine_of(record: Record) -> str | None:
        member = record.by_name.get(name)
        return member.quarantine.reason if member and member.quarantine else None

    if verb == "quarantine":
        confine = Order(me, "quarantine", name, reason)
        await _insist(engine, confine, lambda record: quarantine_of(record) == reason)
    elif verb != "release":
        raise Refused(f"there is no order {verb}")
    elif quarantine_of(record) is None:
        raise Refused(f"node {name} is not quarantined")
    else:
        # A fault that is still there brings a new quarantine at once, so look for the release.
        last = record.entries[-1].number if record.entries else 0
        await _insist(
            engine,
            Order(me, "release", name),
            lambda record: any(
                entry.number > last and entry.type == "released" and entry.details["node"] == name
                for entry in record.entries
            ),
        )
    return {"order": verb, "node": name}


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
