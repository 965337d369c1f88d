"""The document behind `elasticctl status --json`. What is unknown is None."""

from typing import Any

from elasticd.agent.core.blame import Worker, failure_of
from elasticd.agent.engine import Engine

SCHEMA = 1


def status_of(engine: Engine) -> dict[str, Any]:
    node, spec = engine.node, engine.spec
    attempt = node.attempt
    cold_reason = node.warmth.cold_reason or engine.template.cold_reason
    gpus = engine.gpus
    return {
        "schema": SCHEMA,
        "job": {
            "name": spec.name,
            "state": node.state.value,
            "reason": node.reason,
            "generation": node.job.generation,
            "world_size": spec.workers,
            "step": attempt and attempt.step,
            "restarts": max(0, node.job.restarts),
            "goodput": None,
        },
        "checkpoint": {"memory_step": None, "durable_step": node.durable_step},
        "nodes": [
            {
                "name": spec.node_name,
                "state": "quarantined" if node.quarantine else "active",
                "reason": node.quarantine,
                "workers": [_worker(worker) for worker in attempt.workers] if attempt else [],
                "gpus": gpus and [{"uuid": uuid, "health": "unknown"} for uuid in gpus],
                "restart": {
                    "warm": cold_reason is None,
                    "reason": cold_reason,
                    "left_out": engine.template.left_out,
                },
            }
        ],
    }


def _worker(worker: Worker) -> dict[str, Any]:
    if failure_of(worker):
        state = "failed"
    elif worker.exited:
        state = "exited"
    else:
        state = "starting" if worker.pid is None else "running"
    return {"rank": worker.rank, "pid": worker.pid, "state": state}
