"""`elasticctl report`: one HTML page that needs nothing else, and has no script."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from elasticd import __version__, chronicle, client, explain, status, timeline
from elasticd.narrate import narrate
from elasticd.state_dir import StateDir
from elasticd.text import duration, moment, printable

_MAX_LANES, _MAX_INCIDENTS, _MAX_SPANS, _MAX_EVENTS = 24, 200, 400, 200
_LEFT, _WIDTH, _CHART_HEIGHT = 110, 860, 130  # in the drawings' units


def gather(home: StateDir) -> dict[str, Any]:
    entries, now = client.events(home), None
    with contextlib.suppress(client.NotRunning):
        now = client.status(home)
    kept = chronicle.read_account(home)
    spent = now["time"] if now else kept and status.time_of(kept[1])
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
            "goodput": kept and kept[1].goodput,
            "step": kept and (kept[1].open.step or kept[1].reached),
        }
    )
    is_running = now is not None and job["state"] not in ("succeeded", "failed")
    start = entries[0]["time"]
    end = time.time() if is_running else max(entries[-1]["time"], kept[1].at if kept else 0)
    history = client.history(home) or chronicle.read_history(home)
    places = [n for n, entry in enumerate(entries) if entry["type"] == "incident"]
    return {
        "schema": 1,
        "job": job,
        "start": start,
        "end": max(end, start + 0.001),
        "time": spent,
        "causes": Counter(entries[n].get("cause") for n in places),
        "incidents": [explain.with_cost(entries, n) for n in places[-_MAX_INCIDENTS:]],
        "lanes": timeline.lanes(entries, end),
        "step_seconds": [point for point in history if start <= point[0] <= end],
        "events": entries[-_MAX_EVENTS:],
    }


def render(facts: dict[str, Any]) -> str:
    start, end, points = facts["start"], facts["end"], facts["step_seconds"]
    blamed = Counter(incident["node"] for incident in facts["incidents"])
    names = sorted(facts["lanes"], key=lambda name: (name != "", -blamed[name], name))
    top_s = 1.15 * max((point[2] for point in points), default=1) or 1
    form = "%m-%d %H:%M" if end - start > 12 * 3600 else "%H:%M:%S"
    ticks = [start + (end - start) * n / 5 for n in range(6)]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda v: printable(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
    )
    environment.filters |= {
        "duration": duration,
        "moment": moment,
        "narrate": narrate,
        "why": lambda incident: list(explain.why(incident)),
        "x": lambda at: round(_LEFT + _WIDTH * min(1, max(0, (at - start) / (end - start))), 1),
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
