"""`elasticctl why` and `elasticctl stacks`, for people."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from elasticd.agent.core.diagnosis.hangs import format_ranks
from elasticd.state.journal import JournalEntry
from elasticd.text import describe_tier, format_count, format_time

FAULT_DOMAIN_TEXT = {
    "gpu": "a GPU's",
    "node": "the node's",
    "network": "the network's",
    "storage": "the storage's",
    "user": "the job's own code or settings",
    "peer": "another rank's",
    "none": "nobody's",
}
_CAUSE_TEXT = {
    "crash": "A worker failed",
    "hang": "The job hung",
    "gpu_fault": "A GPU had a fault",
    "node_fault": "A node had a fault",
    "straggler": "A rank was slow",
    "node_lost": "A node was lost",
}
_ACTION_TEXT = {
    "fail": "the job was ended",
    "quarantine": "the node was quarantined: `elasticctl release` takes it back",
    "report": "it was only reported",
}
_END_EVENT_TYPES = ("job_ended", "agent_ended")
_HEADLINES = {
    "failed": "The job failed",
    "stopped": "The job was stopped",
    "succeeded": "The job succeeded",
    "paused": "The job was paused",
    "waiting": "The job began to wait",
    "left": "This node left the job",
    "unknown": "The agent wrote its last event",
}
_NO_RESULT_TEXT = "the agent is gone and recorded no result: it was killed, or its host went down"
_EMPTY_INCIDENT = dict.fromkeys(("time", "generation", "cause", "node", "action", "evidence"))


def explain_job(
    entries: Sequence[JournalEntry], is_live: bool
) -> tuple[dict[str, Any] | None, list[str]]:
    """Returns the JSON document and the lines of `elasticctl why`.

    `is_live` says whether the agent that wrote the entries is still running.
    """
    incident, outcome = last_incident(entries), _job_outcome(entries, is_live)
    given = _last_resume_path(entries)
    lines = []
    if outcome:
        headline = _HEADLINES.get(outcome["state"], f"The job was {outcome['state']}")
        lines += [f"{headline} at {format_time(outcome['time'])}.", ""]
        lines += [_format_field("reason", outcome["reason"])]
        outcome["save_problem"] = problem = _save_problem(entries)
        lines += [_format_field("saving", problem), ""] if problem else [""]
    lines += format_incident(incident) if incident else ["There has been no incident."]
    if given and not (incident and incident["given"] == given):
        lines += ["", f"The last start was given {given}."]
    if incident is None and (outcome is None or outcome["state"] == "succeeded"):
        return None, lines
    return (incident or _EMPTY_INCIDENT | {"ranks": []}) | {"outcome": outcome}, lines


def last_incident(entries: Sequence[JournalEntry]) -> dict[str, Any] | None:
    at = max((n for n, entry in enumerate(entries) if entry["type"] == "incident"), default=None)
    return None if at is None else incident_with_cost(entries, at)


def incident_with_cost(entries: Sequence[JournalEntry], at: int) -> dict[str, Any]:
    """Returns the incident at that index, with what followed it and what it cost."""
    incident = entries[at]
    later = list(
        itertools.takewhile(lambda entry: entry["type"] not in _END_EVENT_TYPES, entries[at:])
    )
    has_ended = at + len(later) < len(entries)
    if incident.get("action") in ("report", "fail"):
        later = []

    def first(kind: str) -> JournalEntry:
        found = (e for e in later if e["type"] == kind and e["generation"] > incident["generation"])
        return next(found, {})

    start, recovery = first("generation"), first("recovered")
    step, resumed = incident.get("step"), recovery.get("step")
    is_next = start.get("generation") == incident["generation"] + 1
    return incident | {
        "restarted": bool(start or recovery),
        "ended": has_ended,
        "given": first("checkpoint_given").get("path"),
        "seconds_lost": recovery.get("seconds"),
        "steps_lost": None if step is None or resumed is None else max(0, step - resumed),
        "resumed_from": resumed,
        "tier": recovery.get("tier"),
        "kept": start.get("kept") if is_next else None,
        "replaced": start.get("replaced") if is_next else None,
    }


def _job_outcome(entries: Sequence[JournalEntry], is_live: bool) -> dict[str, Any] | None:
    """Returns how the job ended or why it stands still, or None while it runs."""
    outcome = None
    for entry in entries:
        kind, reason = entry["type"], entry.get("reason")
        if kind in ("agent_started", "generation", "resumed"):
            is_still_paused = kind == "agent_started" and outcome and outcome["state"] == "paused"
            outcome = outcome if is_still_paused else None
        elif kind == "job_ended":
            outcome = {"state": entry["state"], "reason": reason, "time": entry["time"]}
        elif kind == "agent_ended":
            outcome = {"state": "left", "reason": reason, "time": entry["time"]}
        elif kind == "paused":
            outcome = {"state": "paused", "reason": reason, "time": entry["time"]}
        elif kind == "waiting":
            outcome = {"state": "waiting", "reason": f"the job {reason}", "time": entry["time"]}
    has_ended = outcome is not None and outcome["state"] not in ("paused", "waiting")
    if entries and not (is_live or has_ended):
        return {"state": "unknown", "reason": _NO_RESULT_TEXT, "time": entries[-1]["time"]}
    return outcome


def _save_problem(entries: Sequence[JournalEntry]) -> str | None:
    """Returns why saves fail, unless one has succeeded since."""
    for entry in reversed(entries):
        if entry["type"] in ("checkpoint_failed", "stop_refused"):
            return f"step {entry['step']} was not saved: {entry['reason']}"
        if entry["type"] in ("checkpoint", "agent_started"):
            break
    return None


def _last_resume_path(entries: Sequence[JournalEntry]) -> str | None:
    """Returns the path of the other trainer's checkpoint that the last start was given."""
    for entry in reversed(entries):
        if entry["type"] in ("checkpoint_given", "agent_started"):
            return entry.get("path")
    return None


def _format_field(name: str, text: object) -> str:
    return f"{name:<10}" + str(text).replace("\n", "\n" + " " * 10)


def _describe_action(incident: dict[str, Any]) -> str:
    if incident["action"] != "restart":
        return _ACTION_TEXT.get(incident["action"], str(incident["action"]))
    if incident["restarted"]:
        return "the workers were restarted"
    if incident["ended"]:
        return "a restart was planned, but no worker was started again"
    return "a restart is planned, and no worker has started yet"


def format_incident(incident: dict[str, Any]) -> Iterator[str]:
    when = format_time(incident["time"])
    step = "" if incident.get("step") is None else f", after step {incident['step']}"
    what = _CAUSE_TEXT.get(incident["cause"], incident["cause"])
    yield f"{what} at {when}, in generation {incident['generation']}{step}.\n"
    parts = [
        incident["ranks"] and format_ranks(incident["ranks"]),
        incident.get("gpu"),
        incident["node"] and f"node {incident['node']}",
    ]
    yield f"culprit   {' on '.join(filter(None, parts)) or 'the evidence names nobody'}"
    if incident.get("blame") in FAULT_DOMAIN_TEXT:
        yield f"fault     {FAULT_DOMAIN_TEXT[incident['blame']]}"
    yield _format_field("evidence", incident["evidence"])
    yield _format_field("action", _describe_action(incident))
    if incident["given"]:
        yield _format_field("given", incident["given"])
    if (seconds := incident["seconds_lost"]) is not None:
        steps = incident["steps_lost"]
        repeated = "an unknown number of steps" if steps is None else format_count(steps, "step")
        yield f"cost      {seconds:.1f} s and {repeated}"
        if incident["tier"]:
            yield f"resumed   step {incident['resumed_from']}, {describe_tier(incident['tier'])}"
    elif incident["restarted"]:
        yield "cost      not known: the new workers have reported no step or collective"
    if incident["kept"]:
        yield f"kept      {format_ranks(incident['kept'])}, in the same process"
    for reason, ranks in (incident["replaced"] or {}).items():
        yield f"replaced  {format_ranks(ranks)}: {reason}"
    if incident["cause"] == "hang":
        yield "\n`elasticctl stacks --saved` shows where every rank stood."
