"""The verbs of `elasticctl` that change the job. Each returns when the change is complete."""

import time
from typing import Any

from elasticd import client
from elasticd.state_dir import StateDir

Status = dict[str, Any]

_LOOK_S = 0.1
_ENDED = ("succeeded", "failed")


def steer(home: StateDir, verb: str, details: dict[str, Any], timeout_s: float) -> dict[str, Any]:
    """With a timeout of 0, it returns as soon as the job has accepted the order."""
    before = client.status(home)
    done = client.order(home, verb, details)
    if not timeout_s:
        return done
    try:
        status = _await(home, done, before, timeout_s)
    except client.NotRunning:
        if verb in ("stop", "drain"):
            return done
        raise
    saved = status["checkpoint"]
    if verb == "checkpoint":
        if (saved["durable_step"] or 0) < done["step"]:
            raise client.ClientError(
                f"it was not saved, and is being tried again: {saved['problem']}"
            )
        done["step"] = saved["durable_step"]
    return done


def _is_complete(order: dict[str, Any], before: Status, status: Status) -> bool:
    job, saved = status["job"], status["checkpoint"]
    match order["order"]:
        case "checkpoint":
            return (saved["durable_step"] or 0) >= order["step"] or bool(saved["problem"])
        case "drain":
            nodes = status["nodes"]
            return all(node["name"] != order["node"] or node["state"] == "lost" for node in nodes)
        case "pause":
            is_saved = (saved["durable_step"] or 0) >= (saved["memory_step"] or 0)
            return job["state"] == "paused" and (is_saved or bool(saved["problem"]))
        case "resume" | "restart":
            is_new: bool = job["generation"] > before["job"]["generation"]
            return is_new and job["state"] == "running"
    return False  # a stop is complete when the daemon has exited


def _await(home: StateDir, order: dict[str, Any], before: Status, timeout_s: float) -> Status:
    deadline = time.monotonic() + timeout_s
    was = (before["job"]["generation"], before["job"]["state"])
    while not _is_complete(order, before, status := client.status(home)):
        job = status["job"]
        # A service outlives its job, and shows the last one's end until it has begun the next.
        if job["state"] in _ENDED and (job["generation"], job["state"]) != was:
            raise client.ClientError(f"the job has {job['state']}: {job['reason']}")
        if time.monotonic() > deadline:
            raise client.ClientError(
                f"the order stands, but after {timeout_s:g} s the job is {job['state']}: "
                + job["reason"]
            )
        time.sleep(_LOOK_S)
    return status
