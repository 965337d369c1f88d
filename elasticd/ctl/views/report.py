"""`elasticctl report`: one HTML page that needs nothing else, and has no script."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from elasticd import __version__
from elasticd.ctl import client
from elasticd.ctl.views.incident import format_incident, incident_with_cost
from elasticd.state import goodput_history
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from elasticd.state.journal import JournalEntry
from elasticd.text import escape_controls, format_duration, format_time

_MAX_LANES, _MAX_INCIDENTS, _MAX_SPANS, _MAX_EVENTS = 24, 200, 400, 200
_CHART_LEFT, _CHART_WIDTH, _CHART_HEIGHT = 110, 860, 130  # in the drawings' units


def collect_data(home: StateDir) -> dict[str, Any]:
    entries, now = client.events(home), None
    with contextlib.suppress(client.DaemonNotRunning):
        now = client.status(home)
    kept = goodput_history.read_goodput(home)
    spent = now["time"] if now else kept and goodput_history.summarize_time(kept[1])
    if spent:  # earlier jobs have used the directory too
        starts = [n for n, e in enumerate(entries) if e["time"] >= spent["began_at"]]
        ends = [
            n for n, e in enumerate(entries[: min(starts, default=0)]) if e["type"] == "job_ended"
        ]
        entries = entries[max(ends, default=-1) + 1 :]
    ending = next((e for e in entries[-1:] if e["type"].endswith("_ended")), None)
    name = next((e.get("job") for e in reversed(entries) if e["type"] == "agent_started"), "")
    job = (
        now["job"]
        if now
        else {
            "name": name,
            "state": ending.get("state") if ending else "unknown",
            "reason": ending.get("reason") if ending else "its daemon has ended without a word",
            "goodput": kept and kept[1].ratio,
            "step": kept and (kept[1].current.step or kept[1].highest_past_step),
        }
    )
    is_running = now is not None and job["state"] not in ("succeeded", "failed")
    start = entries[0]["time"]
    end = time.time() if is_running else max(entries[-1]["time"], kept[1].updated_at if kept else 0)
    history = client.step_times(home) or goodput_history.read_step_times(home)
    places = [n for n, entry in enumerate(entries) if entry["type"] == "incident"]
    return {
        "schema": 1,
        "job": job,
        "start": start,
        "end": max(end, start + 0.001),
        "time": spent,
        "causes": Counter(entries[n].get("cause") for n in places),
        "incidents": [incident_with_cost(entries, n) for n in places[-_MAX_INCIDENTS:]],
        "lanes": build_timeline(entries, end),
        "step_seconds": [point for point in history if start <= point[0] <= end],
        "events": entries[-_MAX_EVENTS:],
    }


def render_html(facts: dict[str, Any]) -> str:
    start, end, points = facts["start"], facts["end"], facts["step_seconds"]
    blamed = Counter(incident["node"] for incident in facts["incidents"])
    names = sorted(facts["lanes"], key=lambda name: (name != "", -blamed[name], name))
    top_s = 1.15 * max((point[2] for point in points), default=1) or 1
    form = "%m-%d %H:%M" if end - start > 12 * 3600 else "%H:%M:%S"
    ticks = [start + (end - start) * n / 5 for n in range(6)]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda v: (
            escape_controls(v) if isinstance(v, str) and not isinstance(v, Markup) else v
        ),
    )
    environment.filters |= {
        "duration": format_duration,
        "moment": format_time,
        "narrate": format_event,
        "why": lambda incident: list(format_incident(incident)),
        "x": lambda at: round(
            _CHART_LEFT + _CHART_WIDTH * min(1, max(0, (at - start) / (end - start))), 1
        ),
        "y": lambda seconds: round(10 + _CHART_HEIGHT * (1 - seconds / top_s), 1),
    }
    page = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return page.render(
        facts,
        version=__version__,
        shown={name: facts["lanes"][name][-_MAX_SPANS:] for name in names[:_MAX_LANES]},
        ticks=[(at, time.strftime(form, time.localtime(at))) for at in ticks],
        top_s=top_s,
        zone=time.strftime("%Z"),
    )


TimelineSpan = dict[str, Any]  # start, end, state, and the generation if it is training


def build_timeline(entries: Sequence[JournalEntry], end: float) -> dict[str, list[TimelineSpan]]:
    """By node. The job's own has the empty name."""
    spans: dict[str, list[TimelineSpan]] = defaultdict(list)
    states: dict[str, str] = {}

    def put(name: str, state: str | None, entry: JournalEntry) -> None:
        if states.pop(name, None):
            spans[name][-1]["end"] = max(entry["time"], spans[name][-1]["start"])
        if state:
            states[name] = state
            span = {"start": entry["time"], "end": end, "generation": entry["generation"]}
            spans[name].append(span | {"state": state})

    def halt(state: str | None, entry: JournalEntry) -> None:
        for name in [
            name for name in states if states[name] in ("training", "recovering", "paused")
        ]:
            put(name, state, entry)

    for entry in entries:
        match entry:
            case {"type": "generation"}:
                halt(None, entry)
                for name in ("", *entry.get("nodes", ())):
                    put(str(name), "training", entry)
            case {"type": "incident", "node": node, "action": action}:
                if action != "report" and (entry.get("ranks") or entry.get("cause") == "hang"):
                    halt("recovering", entry)
                if node and (action == "quarantine" or entry.get("cause") == "node_lost"):
                    put(node, "quarantined" if action == "quarantine" else "lost", entry)
            case {"type": "quarantined", "node": str(node)}:
                put(node, "quarantined", entry)
            case {"type": "released" | "node_left", "node": str(node)}:
                put(node, None, entry)
            case {"type": "nodes_joined", "nodes": list(names)}:
                for name in (name for name in names if states.get(name) == "lost"):
                    put(name, None, entry)
            case {"type": "paused"}:
                halt("paused", entry)
            case {"type": "job_ended" | "agent_ended" | "agent_started"}:
                halt(None, entry)
    return dict(spans)
