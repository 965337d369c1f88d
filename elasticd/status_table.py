"""`elasticctl status` for people."""

from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from elasticd.text import printable, tier_words

_GOOD = ("running", "succeeded", "active", "ok")
_BAD = ("failed", "quarantined", "lost")


def print_status(status: dict[str, Any]) -> None:
    job = status["job"]
    summary = Table.grid(padding=(0, 2))
    summary.add_row("job", _text(job["name"]))
    summary.add_row("state", _state(job["state"]) + _text(f": {job['reason']}"))
    if job["suspect"]:
        summary.add_row("suspect", _text(job["suspect"]))
    summary.add_row("generation", _text(job["generation"]))
    summary.add_row("restarts", _text(job["restarts"]))
    summary.add_row("world size", _text(job["world_size"]))
    summary.add_row("step", _text(job["step"]))
    saved = status["checkpoint"]
    tiers = {"in memory": "memory_step", "replicated": "replica_step", "on disk": "durable_step"}
    steps = [f"{saved[key]} {tier}" for tier, key in tiers.items() if saved[key] is not None]
    summary.add_row("saved step", _text(", ".join(steps) or None))
    if saved["restored_from"]:
        summary.add_row(
            "resumed", _text(f"step {saved['resumed_from']}, {tier_words(saved['restored_from'])}")
        )
    if saved["problem"]:
        summary.add_row("saving", _state("failed") + _text(f": {saved['problem']}"))

    nodes = Table(
        "NODE", "STATE", "RANK", "PID", "WORKER", "GPUS", "NEXT RESTART", box=None, pad_edge=False
    )
    notes = []
    for node in status["nodes"]:
        restart = node["restart"] or {"warm": None, "reason": None, "left_out": {}}
        first = [_text(node["name"]), _state(node["state"])]
        start = _text({True: "warm", False: "cold", None: None}[restart["warm"]])
        last = [_gpus(node["gpus"]), start]
        for worker in node["workers"] or [{"rank": None, "pid": None, "state": None}]:
            cells = [_text(worker["rank"]), _text(worker["pid"]), _state(worker["state"])]
            nodes.add_row(*first, *cells, *last)
            first = last = [Text(), Text()]
        remarks = [node["reason"], restart["reason"] and f"cold, because {restart['reason']}"]
        remarks += [finding for finding in node["findings"] if finding != node["reason"]]
        remarks += [
            f"{name} is not preloaded: it {why}" for name, why in restart["left_out"].items()
        ]
        notes += [_text(f"{node['name']}: {remark}") for remark in remarks if remark]

    console = Console(highlight=False)
    for part in (summary, "", nodes, *([""] if notes else []), *notes):
        console.print(part)


def _gpus(gpus: list[dict[str, Any]] | None) -> Text:
    counts = Counter(gpu["health"] for gpu in gpus or ())
    parts = [_text(f"{number} ") + _state(health) for health, number in counts.items()]
    return Text(", ").join(parts) if parts else _text("unknown" if gpus is None else "none")


def _text(value: object) -> Text:
    """A `Text` is never read as markup."""
    return Text("-" if value is None else printable(str(value)))


def _state(state: str | None) -> Text:
    text = _text(state)
    text.stylize("green" if state in _GOOD else "red" if state in _BAD else "yellow")
    return text
