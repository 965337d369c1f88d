"""`elasticctl report`: a single HTML page without scripts or external resources."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import jinja2
from markupsafe import Markup

from elasticd import __version__
from elasticd.agent.core.journal_events import JournalEntry
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.ctl import client
from elasticd.ctl.views.incident import explain_incidents, format_incident
from elasticd.state import goodput_history
from elasticd.state.directory import StateDir
from elasticd.state.event_text import format_event
from elasticd.text import escape_controls, format_duration, format_time

_MAX_LANES = 24
_MAX_INCIDENTS = 200
_MAX_SPANS = 400
_MAX_EVENTS = 200
# In the units of the SVG view boxes in report.html.
_CHART_LEFT = 110
_CHART_WIDTH = 860
_CHART_HEIGHT = 130
_JOB_LANE = ""


def collect_data(state_dir: StateDir) -> dict[str, Any]:
    """Returns the page's data, which `elasticctl report --json` prints."""
    entries = client.events(state_dir)
    status = None
    with contextlib.suppress(client.DaemonNotRunning):
        status = client.status(state_dir)
    goodput_file = goodput_history.read_goodput(state_dir)
    goodput = goodput_file.goodput if goodput_file else None
    if status:
        time_spent = status["time"]
    else:
        time_spent = goodput_history.summarize_time(goodput) if goodput else None
    if time_spent:
        entries = _without_earlier_jobs(entries, time_spent["began_at"])
    job: Mapping[str, object] = status["job"] if status else _describe_ended_job(entries, goodput)
    start = entries[0]["time"]
    if status and job["state"] not in ("succeeded", "failed"):
        end = time.time()
    else:
        end = max(entries[-1]["time"], goodput.updated_at if goodput else 0)
    step_times = client.step_times(state_dir) or goodput_history.read_step_times(state_dir)
    return {
        "schema": 1,
        "job": job,
        "start": start,
        "end": max(end, start + 0.001),
        "time": time_spent,
        "causes": Counter(entry.get("cause") for entry in entries if entry["type"] == "incident"),
        "incidents": explain_incidents(entries, _MAX_INCIDENTS),
        "lanes": build_timeline(entries, end),
        "step_seconds": [point for point in step_times if start <= point[0] <= end],
        "events": entries[-_MAX_EVENTS:],
    }


def _without_earlier_jobs(entries: list[JournalEntry], began_at: float) -> list[JournalEntry]:
    """Drops the entries of the jobs that used this state directory before `began_at`."""
    first = next((n for n, entry in enumerate(entries) if entry["time"] >= began_at), 0)
    earlier_ends = [n for n in range(first) if entries[n]["type"] == "job_ended"]
    return entries[earlier_ends[-1] + 1 :] if earlier_ends else entries


def _describe_ended_job(
    entries: Sequence[JournalEntry], goodput: GoodputStats | None
) -> dict[str, object]:
    """Returns what the page needs of the status's job section, after the daemon has exited."""
    state, reason = "unknown", "the daemon is gone and recorded no result"
    last = entries[-1]
    if last["type"] == "job_ended" or last["type"] == "agent_ended":
        state, reason = last["state"], last["reason"]
    return {
        "name": next((e.get("job") for e in reversed(entries) if e["type"] == "agent_started"), ""),
        "state": state,
        "reason": reason,
        "goodput": goodput.ratio if goodput else None,
        "step": (goodput.current.step or goodput.highest_past_step) if goodput else None,
    }


def render_html(data: dict[str, Any]) -> str:
    start, duration_s = data["start"], data["end"] - data["start"]
    incident_counts = Counter(incident["node"] for incident in data["incidents"])
    lanes = sorted(data["lanes"], key=lambda n: (n != _JOB_LANE, -incident_counts[n], n))
    slowest_step_s = max((step_s for _, _, step_s in data["step_seconds"]), default=1)
    y_max_s = 1.15 * slowest_step_s or 1
    tick_format = "%m-%d %H:%M" if duration_s > 12 * 3600 else "%H:%M:%S"
    ticks = [start + duration_s * n / 5 for n in range(6)]

    def x(at: float) -> float:
        fraction = min(1.0, max(0.0, (at - start) / duration_s))
        return float(round(_CHART_LEFT + _CHART_WIDTH * fraction, 1))

    def y(seconds: float) -> float:
        return round(10 + _CHART_HEIGHT * (1 - seconds / y_max_s), 1)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_escape_plain_text
    )
    environment.filters |= {
        "duration": format_duration,
        "timestamp": format_time,
        "event_text": format_event,
        "incident_lines": lambda incident: list(format_incident(incident)),
        "x": x,
        "y": y,
    }
    page = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return page.render(
        data,
        version=__version__,
        shown={name: data["lanes"][name][-_MAX_SPANS:] for name in lanes[:_MAX_LANES]},
        ticks=[(at, time.strftime(tick_format, time.localtime(at))) for at in ticks],
        y_max_s=y_max_s,
        zone=time.strftime("%Z"),
    )


def _escape_plain_text(value: object) -> object:
    is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return escape_controls(str(value)) if is_plain_text else value


class TimelineSpan(TypedDict):
    start: float
    end: float
    generation: int
    state: str


def build_timeline(entries: Sequence[JournalEntry], end: float) -> dict[str, list[TimelineSpan]]:
    """Returns one lane of spans for each node. The job's own lane has the empty name."""
    lanes: dict[str, list[TimelineSpan]] = defaultdict(list)
    states: dict[str, str] = {}  # of the lanes whose last span is still open

    def set_state(lane: str, state: str | None, entry: JournalEntry) -> None:
        at = entry["time"]
        if states.pop(lane, None):
            lanes[lane][-1]["end"] = max(at, lanes[lane][-1]["start"])
        if state:
            states[lane] = state
            lanes[lane].append(
                {"start": at, "end": end, "generation": entry["generation"], "state": state}
            )

    def set_active_lanes(state: str | None, entry: JournalEntry) -> None:
        for lane, current in list(states.items()):
            if current in ("training", "recovering", "paused"):
                set_state(lane, state, entry)

    for entry in entries:
        match entry["type"]:
            case "generation":
                set_active_lanes(None, entry)
                for lane in (_JOB_LANE, *entry.get("nodes", ())):
                    set_state(lane, "training", entry)
            case "incident":
                if entry["action"] != "report" and (entry["ranks"] or entry["cause"] == "hang"):
                    set_active_lanes("recovering", entry)
                if entry["node"] and entry["action"] == "quarantine":
                    set_state(entry["node"], "quarantined", entry)
                elif entry["node"] and entry["cause"] == "node_lost":
                    set_state(entry["node"], "lost", entry)
            case "quarantined" if entry["node"]:
                set_state(entry["node"], "quarantined", entry)
            case "released" | "node_left" if entry["node"]:
                set_state(entry["node"], None, entry)
            case "nodes_joined":
                for node in entry["nodes"]:
                    if states.get(node) == "lost":
                        set_state(node, None, entry)
            case "paused":
                set_active_lanes("paused", entry)
            case "job_ended" | "agent_ended" | "agent_started":
                set_active_lanes(None, entry)
    return dict(lanes)
