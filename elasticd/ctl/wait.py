"""The verbs of `elasticctl` that change the job. Each returns when the change is complete."""

import itertools
import time
from typing import Any

from elasticd.ctl import client
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from elasticd.state.journal import JournalEntry

Status = dict[str, Any]

_POLL_INTERVAL_S = 0.1
_FINAL_STATES = ("succeeded", "failed")


def send_and_wait(
    home: StateDir, verb: str, details: dict[str, Any], timeout_s: float
) -> dict[str, Any]:
    """With a timeout of 0, it returns as soon as the job has accepted the order."""
    before = client.status(home)
    earlier = client.events(home)[-1:] if verb in ("stop", "checkpoint") else []
    done = client.send_command(home, verb, details)
    if not timeout_s:
        return done
    if verb == "checkpoint" and "directory" in done:
        return done | {"step": _wait_for_rescue(home, done["directory"], earlier, timeout_s)}
    try:
        status = _wait_until_complete(home, done, before, timeout_s)
    except client.DaemonNotRunning:
        if verb == "drain":
            return done
        if verb == "stop":
            had_snapshot = before["checkpoint"]["memory_step"] is not None
            return done | _stop_result(_events_after(home, earlier), had_snapshot, details["force"])
        raise
    saved = status["checkpoint"]
    if verb == "checkpoint":
        if (saved["durable_step"] or 0) < done["step"]:
            raise client.ClientError(
                f"it was not saved, and is being tried again: {saved['problem']}. `elasticctl "
                "checkpoint --to DIR` saves it elsewhere"
            )
        done["step"] = saved["durable_step"]
    elif verb == "stop":
        raise client.ClientError(
            f"the job is paused instead, and {_describe_unsaved_step(saved)}. `elasticctl stop --force` "
            "stops it regardless"
        )
    elif verb == "pause" and not (_is_saved(saved) or details["force"]):
        raise client.ClientError(f"the job is paused, but {_describe_unsaved_step(saved)}")
    return done


def _describe_unsaved_step(saved: dict[str, Any]) -> str:
    return (
        f"step {saved['memory_step']} is only in memory: {saved['problem'] or 'its save is slow'}. "
        "Fix that, or save it elsewhere with `elasticctl checkpoint --to DIR`"
    )


def _is_saved(saved: dict[str, Any]) -> bool:
    rescued_step = saved["rescued"]["step"] if saved["rescued"] else 0
    return bool(max(saved["durable_step"] or 0, rescued_step) >= (saved["memory_step"] or 0))


def _stop_result(news: list[JournalEntry], had_snapshot: bool, is_forced: bool) -> dict[str, Any]:
    end = next((entry for entry in news if entry["type"] == "job_ended"), {})
    if not end and not any(entry["type"] == "agent_ended" for entry in news) and had_snapshot:
        raise client.ClientError(
            "the daemon has died during the stop: see `elasticctl checkpoints`"
        )
    lost_steps = end.get("lost_steps", 0)
    if end.get("state") == "failed" or (lost_steps and not is_forced):
        raise client.ClientError(format_event(end))
    return {"lost_steps": lost_steps, "reason": end.get("reason")}


def _wait_for_rescue(
    home: StateDir, directory: str, earlier: list[JournalEntry], timeout_s: float
) -> int:
    """Follows the events, since a job that was waiting for this exits right after it."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        is_live = home.is_live()
        for entry in _events_after(home, earlier):
            if entry["type"] == "rescued" and entry["directory"] == directory:
                return int(entry["step"])
            if entry["type"] == "rescue_failed" and entry["directory"] == directory:
                raise client.ClientError(format_event(entry))
        if not is_live:
            raise client.ClientError(f"the daemon has exited, and nothing was saved in {directory}")
        time.sleep(2 * _POLL_INTERVAL_S)
    raise client.ClientError(f"the order stands, but nothing is saved after {timeout_s:g} s")


def _events_after(home: StateDir, earlier: list[JournalEntry]) -> list[JournalEntry]:
    """`earlier` has the last event that is not wanted, if there was one."""
    newest_first = reversed(client.events(home))
    return list(itertools.takewhile(lambda entry: entry not in earlier, newest_first))


def _is_complete(order: dict[str, Any], before: Status, status: Status) -> bool:
    job, saved = status["job"], status["checkpoint"]
    match order["order"]:
        case "checkpoint":
            return (saved["durable_step"] or 0) >= order["step"] or bool(saved["problem"])
        case "drain":
            nodes = status["nodes"]
            return all(node["name"] != order["node"] or node["state"] == "lost" for node in nodes)
        case "pause":
            return job["state"] == "paused" and (_is_saved(saved) or bool(saved["problem"]))
        case "stop":  # it ends with the daemon's exit, unless the job refuses it
            return job["state"] == "paused" and not job["stopping"]
        case "resume" | "restart":
            is_new: bool = job["generation"] > before["job"]["generation"]
            return is_new and job["state"] == "running"
    return False


def _wait_until_complete(
    home: StateDir, order: dict[str, Any], before: Status, timeout_s: float
) -> Status:
    deadline = time.monotonic() + timeout_s
    was = (before["job"]["generation"], before["job"]["state"])
    while not _is_complete(order, before, status := client.status(home)):
        job = status["job"]
        # A service outlives its job, and shows the last one's end until it has begun the next.
        if job["state"] in _FINAL_STATES and (job["generation"], job["state"]) != was:
            raise client.ClientError(f"the job has {job['state']}: {job['reason']}")
        if time.monotonic() > deadline:
            raise client.ClientError(
                f"the order stands, but after {timeout_s:g} s the job is {job['state']}: "
                + job["reason"]
            )
        time.sleep(_POLL_INTERVAL_S)
    return status
