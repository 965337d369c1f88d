"""Asks a daemon over its control socket."""

import http.client
import json
import os
from pathlib import Path
from typing import Any

from elasticd.state import journal, registry
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event

_TIMEOUT_S = 60.0
_LIFECYCLE_EVENT_TYPES = ("agent_started", "agent_ended", "job_ended")


class ClientError(Exception):
    pass


class DaemonNotRunning(ClientError):
    pass


def find_state_dir(chosen: Path | None) -> StateDir:
    """The chosen directory; else that of the one running daemon; else the last one used."""
    if chosen:
        return StateDir(chosen)
    known = registry.list_state_dirs()
    live = [candidate for candidate in known if candidate.is_live()]
    if len(live) > 1:
        choices = "".join(f"\n  --state-dir {candidate.path}" for candidate in live)
        raise ClientError(f"{len(live)} daemons are running; choose one:{choices}")
    if not known:
        if theirs := [
            path for path in registry.service_state_dirs() if not os.access(path, os.X_OK)
        ]:
            raise ClientError(f"{theirs[0]} belongs to another user: ask with sudo")
        raise DaemonNotRunning(
            "no elasticd is running: start one, or name its folder with --state-dir"
        )
    return (live or known)[0]


def status(home: StateDir) -> dict[str, Any]:
    body = _request(home, "GET", "/status")
    if body is None:
        summary = _summarize_last_run(journal.tail(home.journal))
        raise DaemonNotRunning(f"no elasticd is running in {home.path}{summary}")
    document: dict[str, Any] = json.loads(body)
    return document


def _summarize_last_run(entries: list[journal.JournalEntry]) -> str:
    lives = [entry for entry in entries if entry["type"] in _LIFECYCLE_EVENT_TYPES]
    saves = [entry for entry in entries if entry["type"] in ("checkpoint", "rescued")]
    summary = ""
    if lives and lives[-1]["type"] != "agent_started":
        summary = f" ({format_event(lives[-1])})"
        if lives[-1].get("last_step") is not None:
            summary += f"\n  last step: {lives[-1]['last_step']}"
    if saves:
        step, directory = saves[-1]["step"], saves[-1]["directory"]
        place = [f"step {step}"] * (step is not None) + [str(directory)] * bool(directory)
        summary += f"\n  last checkpoint: {' in '.join(place)}"
    return summary


def events(home: StateDir) -> list[journal.JournalEntry]:
    body = _request(home, "GET", "/events")
    if body is not None:
        return [json.loads(line) for line in body.splitlines()]
    entries = journal.read(home.journal)
    if not entries:
        raise DaemonNotRunning(f"there is no journal in {home.path}: check --state-dir")
    return entries


def step_times(home: StateDir) -> list[Any] | None:
    body = _request(home, "GET", "/history")
    return None if body is None else list(json.loads(body))


def send_command(home: StateDir, verb: str, details: dict[str, Any]) -> dict[str, Any]:
    body = _request(home, "POST", f"/orders/{verb}", details)
    if body is None:
        raise DaemonNotRunning(f"no elasticd is running in {home.path}")
    return dict(json.loads(body))


def query_nodes(
    home: StateDir, topic: str, question: dict[str, Any]
) -> tuple[list[str], list[Any]]:
    """Returns the nodes that gave no answer, and what the others have for each rank."""
    if body := _request(home, "POST", f"/{topic}", question):
        by_node = json.loads(body)
    elif topic == "stacks":
        raise DaemonNotRunning(
            f"no elasticd is running in {home.path}: --saved shows the last hang's"
        )
    else:
        from elasticd.agent.logs import reader  # pydantic is slow to import

        by_node = {"": reader.query_logs(home.logs, topic, question)}
    answers = [answer for answer in by_node.values() if answer]
    newest = max((answer.get("generation") or 0 for answer in answers), default=0)
    ranks = [one for a in answers if (a.get("generation") or 0) == newest for one in a["ranks"]]
    silent = [name for name, answer in by_node.items() if answer is None]
    return silent, sorted(ranks, key=lambda one: one["rank"])


def _request(home: StateDir, method: str, path: str, body: Any = None) -> bytes | None:
    connection = http.client.HTTPConnection("elasticd")
    try:
        connection.sock = home.connect(_TIMEOUT_S)
        if connection.sock is None:
            return None
        connection.request(method, path, None if body is None else json.dumps(body))
        response = connection.getresponse()
        if response.status != http.client.OK:
            raise ClientError(response.read().decode(errors="replace"))
        return response.read()
    except PermissionError:
        raise ClientError(f"{home.path} belongs to another user: ask as that user") from None
    except (ConnectionError, http.client.IncompleteRead):
        return None  # it was just exiting
    except (OSError, http.client.HTTPException) as error:
        raise ClientError(f"the daemon in {home.path} does not answer ({error})") from None
    finally:
        connection.close()
