"""Reads off the journal what each node was doing when."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from elasticd.journal import Entry

Span = dict[str, Any]  # start, end, state, and the generation if it is training


def lanes(entries: Sequence[Entry], end: float) -> dict[str, list[Span]]:
    """By node. The job's own has the empty name."""
    spans: dict[str, list[Span]] = defaultdict(list)
    states: dict[str, str] = {}

    def put(name: str, state: str | None, entry: Entry) -> None:
        if states.pop(name, None):
            spans[name][-1]["end"] = max(entry["time"], spans[name][-1]["start"])
        if state:
            states[name] = state
            span = {"start": entry["time"], "end": end, "generation": entry["generation"]}
            spans[name].append(span | {"state": state})

    def halt(state: str | None, entry: Entry) -> None:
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
