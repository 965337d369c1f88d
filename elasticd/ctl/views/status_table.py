"""`elasticctl status` for people. Problems come first, and many healthy nodes are counted."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from elasticd.text import describe_tier, escape_controls, format_count, format_duration

Status = dict[str, Any]

_GOOD_STATES = ("running", "succeeded", "active", "ok")
_BAD_STATES = ("failed", "quarantined", "lost", "error")
_PROBLEM_STATES = ("lost", "quarantined", "draining")
_MAX_ROWS = 16
_MAX_NOTE_CHARS = 200


def print_status(status: Status, everything: bool = False) -> None:
    _print_renderable(render_status(status, everything))


def print_checks(checks: Sequence[tuple[str, str, str, str | None]]) -> None:
    """Each has a level, a name, a text and a mend."""
    grid = Table.grid(padding=(0, 2))
    for level, name, text, mend in checks:
        grid.add_row(
            _state_text(level),
            _plain_text(name),
            _plain_text(f"{text}\n→ {mend}" if mend else text),
        )
    _print_renderable(grid)


def render_status(status: Status, everything: bool = False) -> Group:
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold", no_wrap=True)
    summary.add_column(overflow="fold")
    for name, text in (*_job_rows(status), *_checkpoint_rows(status["checkpoint"])):
        summary.add_row(name, text)
    nodes = status["nodes"]
    sick = sorted(
        filter(_has_problem, nodes), key=lambda n: (*_PROBLEM_STATES, n["state"]).index(n["state"])
    )
    well = [node for node in nodes if not _has_problem(node)]
    states = Counter(node["state"] for node in nodes)
    summary.add_row("nodes", _state_counts(states))
    shown = sick + well if everything or len(nodes) <= _MAX_ROWS else sick[:_MAX_ROWS]
    parts: list[Any] = [summary, *(["", _node_table(shown)] if shown else [])]
    if remarks := [remark for node in shown for remark in _node_notes(node)]:
        parts += ["", *remarks]
    if len(shown) < len(nodes):
        more = f"{len(sick) - len(shown)} more with problems, and " * (len(sick) > len(shown))
        parts += [
            "",
            Text(f"{more}{format_count(len(well), 'healthy node')}: --all lists them", "dim"),
        ]
    return Group(*parts)


def _print_renderable(content: Any) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:  # whole lines, for grep
        console.width = 1000
    with console.capture() as capture:
        console.print(content)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _job_rows(status: Status) -> Iterator[tuple[str, Text]]:
    job, spent = status["job"], status.get("time")
    if job["name"]:
        restarts = format_count(job["restarts"], "restart")
        size = f", world size {job['world_size']}" if job["world_size"] else ""
        yield "job", _plain_text(f"{job['name']}: generation {job['generation']}{size}, {restarts}")
    yield "state", _state_text(job["state"]) + _plain_text(f": {job['reason']}")
    if job["suspect"]:
        yield "suspect", _plain_text(job["suspect"], "yellow")
    if problem := status.get("daemon", {}).get("config_problem"):
        yield "config", _state_text("failed") + _plain_text(f": {problem}")
    if job["step"] is not None:
        pace = f", {format_duration(job['step_seconds'])} each" if job.get("step_seconds") else ""
        yield "step", _plain_text(f"{job['step']}{pace}")
    if spent and job["goodput"] is None:
        yield "goodput", _plain_text("unknown: the script has reported no steps")
    elif spent:
        seconds = spent["seconds"]
        lost = sorted(seconds.keys() - {"training", "paused"}, key=seconds.get, reverse=True)[:3]
        why = ", ".join(
            f"{k.replace('_', ' ')} {format_duration(seconds[k])}" for k in lost if seconds[k]
        )
        total = format_duration(sum(seconds.values()) - seconds["paused"])
        yield (
            "goodput",
            _plain_text(f"{job['goodput']:.1%} of {total}") + _plain_text(f"  ({why})", "dim"),
        )


def _checkpoint_rows(saved: dict[str, Any]) -> Iterator[tuple[str, Text]]:
    tiers = {"in memory": "memory_step", "replicated": "replica_step", "on disk": "durable_step"}
    at = saved.get("saved_at")
    age = f" ({format_duration(max(0, time.time() - at))} ago)" if at else ""
    if steps := [f"{saved[key]} {tier}" for tier, key in tiers.items() if saved[key] is not None]:
        yield "saved step", _plain_text(", ".join(steps) + age)
    if saved.get("path"):
        yield "checkpoint", _plain_text(saved["path"] + age * (not steps))
    if saved.get("unsaved_steps") is None and saved.get("unsaved_seconds") is not None:
        yield (
            "at risk",
            _plain_text(f"{format_duration(saved['unsaved_seconds'])} of work not yet on disk"),
        )
    if unsaved := saved.get("unsaved_steps"):
        work = f" ({format_duration(saved['unsaved_seconds'])})" if saved["unsaved_seconds"] else ""
        yield "at risk", _plain_text(f"{format_count(unsaved, 'step')}{work} not yet on disk")
    if saved["restored_from"]:
        yield (
            "resumed",
            _plain_text(f"step {saved['resumed_from']}, {describe_tier(saved['restored_from'])}"),
        )
    if saved["problem"]:
        yield "saving", _state_text("failed") + _plain_text(f": {saved['problem']}")


def _has_problem(node: dict[str, Any]) -> bool:
    bad_gpu = any(gpu["health"] in ("degraded", "failed") for gpu in node["gpus"] or ())
    bad_worker = any(worker["state"] == "failed" for worker in node["workers"])
    return bool(node["state"] in _PROBLEM_STATES or node["findings"] or bad_gpu or bad_worker)


def _node_table(nodes: Sequence[dict[str, Any]]) -> Table:
    titles = ("NODE", "STATE", "RANK", "PID", "WORKER", "GPUS", "NEXT RESTART")
    table = Table(*titles, box=None, pad_edge=False)
    lists_workers = sum(len(node["workers"]) for node in nodes) <= _MAX_ROWS
    for node in nodes:
        workers, warm = node["workers"], (node["restart"] or {}).get("warm")
        rows = [
            [_plain_text(w["rank"]), _plain_text(w["pid"]), _state_text(w["state"])]
            for w in workers
        ]
        if workers[1:] and not lists_workers:
            ranks = f"{workers[0]['rank']}-{workers[-1]['rank']}"
            rows = [
                [
                    _plain_text(ranks),
                    _plain_text(None),
                    _state_counts(Counter(w["state"] for w in workers)),
                ]
            ]
        gpus = _state_counts(Counter(gpu["health"] for gpu in node["gpus"] or ()))
        first = [_plain_text(node["name"]), _state_text(node["state"])]
        last = [gpus or _plain_text("unknown" if node["gpus"] is None else "none")]
        last.append(_plain_text({True: "warm", False: "cold", None: None}[warm]))
        for row in rows or [[_plain_text(None)] * 3]:
            table.add_row(*first, *row, *last)
            first = last = [Text(), Text()]
    return table


def _node_notes(node: dict[str, Any]) -> Iterator[Text]:
    restart = node["restart"] or {"reason": None, "left_out": {}}
    problems = dict.fromkeys(filter(None, [node["reason"], *node["findings"]]))
    notes = [f"{name} is not preloaded: it {why}" for name, why in restart["left_out"].items()]
    if restart["reason"] and node["workers"]:
        notes.insert(0, f"cold, because {restart['reason']}")
    for texts, style in ((problems, "yellow"), (notes, "dim")):
        for text in texts:
            yield _plain_text(f"{node['name']}: {text[:_MAX_NOTE_CHARS]}", style)


def _state_counts(states: Counter[str]) -> Text:
    return Text(", ").join(
        _plain_text(f"{number} ") + _state_text(state) for state, number in states.items()
    )


def _plain_text(value: object, style: str = "") -> Text:
    """A `Text` is never read as markup."""
    text = Text("-" if value is None else escape_controls(str(value)))
    text.stylize(style)
    return text


def _state_text(state: str) -> Text:
    return _plain_text(
        state, "green" if state in _GOOD_STATES else "red" if state in _BAD_STATES else "yellow"
    )
