"""`elasticctl why`: explains the job's outcome and its last incident from the journal."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

from elasticd.agent.core.diagnosis.rank_text import format_ranks
from elasticd.agent.core.journal_events import IncidentEntry, JournalEntry
from elasticd.text import describe_tier, format_count, format_time

FAULT_DOMAIN_TEXT = {
    "gpu": "a GPU",
    "node": "the node",
    "network": "the network",
    "storage": "the storage",
    "user": "the job's own code or settings",
    "peer": "another rank",
    "none": "nothing",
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
    "quarantine": "the node was quarantined: `elasticctl release` returns it to the job",
    "report": "none: the incident was only reported",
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


class _Recovery(TypedDict):
    """What followed an incident, and what the incident cost."""

    restarted: bool
    ended: bool
    given: str | None  # the external checkpoint that the new workers were told to resume from
    given_snapshot_step: int | None  # set if they were to prefer a snapshot to it
    seconds_lost: float | None
    steps_lost: int | None
    resumed_from: int | None
    tier: str | None
    kept: list[int] | None
    replaced: dict[str, list[int]] | None


class ExplainedIncident(IncidentEntry, _Recovery):
    pass


class _JobOutcome(TypedDict):
    state: str  # a key of _HEADLINES
    reason: str
    time: float


def explain_job(
    entries: Sequence[JournalEntry], is_live: bool
) -> tuple[dict[str, Any] | None, list[str]]:
    """Returns the JSON document and the lines of `elasticctl why`.

    `is_live` says whether the agent that wrote the entries is still running.
    """
    incidents = explain_incidents(entries, max_count=1)
    incident = incidents[0] if incidents else None
    outcome = _job_outcome(entries, is_live)
    save_problem = _save_problem(entries)
    lines = []
    if outcome:
        headline = _HEADLINES.get(outcome["state"], f"The job was {outcome['state']}")
        lines += [f"{headline} at {format_time(outcome['time'])}.", ""]
        lines.append(_format_field("reason", outcome["reason"]))
        if save_problem:
            lines.append(_format_field("saving", save_problem))
        lines.append("")
    lines += format_incident(incident) if incident else ["There has been no incident."]
    source = _last_resume_source(entries)
    if source and not (incident and _describe_given(incident) == source):
        lines += ["", f"The workers were last told to resume from {source}."]
    if incident is None and (outcome is None or outcome["state"] == "succeeded"):
        return None, lines
    document: dict[str, Any] = dict(incident) if incident else {**_EMPTY_INCIDENT, "ranks": []}
    document["outcome"] = {**outcome, "save_problem": save_problem} if outcome else None
    return document, lines


def explain_incidents(entries: Sequence[JournalEntry], max_count: int) -> list[ExplainedIncident]:
    """Returns the most recent incidents, oldest first, each with the recovery from it."""
    incidents = [(n, entry) for n, entry in enumerate(entries) if entry["type"] == "incident"]
    return [
        {**incident, **_find_recovery(incident, entries[n:])}
        for n, incident in incidents[-max_count:]
    ]


def _find_recovery(incident: IncidentEntry, later: Sequence[JournalEntry]) -> _Recovery:
    same_run = list(itertools.takewhile(lambda e: e["type"] not in _END_EVENT_TYPES, later))
    after_restart = []
    if incident.get("action") not in ("report", "fail"):
        after_restart = [e for e in same_run if e["generation"] > incident["generation"]]
    start = next((e for e in after_restart if e["type"] == "generation"), None)
    recovered = next((e for e in after_restart if e["type"] == "recovered"), None)
    given = next((e for e in after_restart if e["type"] == "checkpoint_given"), None)
    last_step = incident.get("step")
    resumed_from = recovered.get("step") if recovered else None
    steps_lost = None
    if last_step is not None and resumed_from is not None:
        steps_lost = max(0, last_step - resumed_from)
    # Which processes were kept says something about this incident only in the next generation.
    next_start = start if start and start["generation"] == incident["generation"] + 1 else None
    return {
        "restarted": bool(start or recovered),
        "ended": len(same_run) < len(later),
        "given": given.get("path") if given else None,
        "given_snapshot_step": given.get("snapshot_step") if given else None,
        "seconds_lost": recovered.get("seconds") if recovered else None,
        "steps_lost": steps_lost,
        "resumed_from": resumed_from,
        "tier": recovered.get("tier") if recovered else None,
        "kept": next_start.get("kept") if next_start else None,
        "replaced": next_start.get("replaced") if next_start else None,
    }


def _job_outcome(entries: Sequence[JournalEntry], is_live: bool) -> _JobOutcome | None:
    """Returns how the job ended or why it is not training, or None while it runs."""
    outcome: _JobOutcome | None = None
    for entry in entries:
        time = entry["time"]
        match entry["type"]:
            case "agent_started" if outcome and outcome["state"] == "paused":
                pass  # a pause survives a restart of the agent
            case "agent_started" | "generation" | "resumed":
                outcome = None
            case "job_ended":
                outcome = {"state": entry["state"], "reason": entry["reason"], "time": time}
            case "agent_ended":
                outcome = {"state": "left", "reason": entry["reason"], "time": time}
            case "paused":
                outcome = {"state": "paused", "reason": entry["reason"], "time": time}
            case "waiting":
                outcome = {"state": "waiting", "reason": f"the job {entry['reason']}", "time": time}
    has_ended = outcome is not None and outcome["state"] not in ("paused", "waiting")
    if entries and not (is_live or has_ended):
        return {"state": "unknown", "reason": _NO_RESULT_TEXT, "time": entries[-1]["time"]}
    return outcome


def _save_problem(entries: Sequence[JournalEntry]) -> str | None:
    """Returns why the last save failed, unless one has succeeded since."""
    for entry in reversed(entries):
        match entry["type"]:
            case "checkpoint_failed" | "stop_refused":
                return f"step {entry['step']} was not saved: {entry['reason']}"
            case "checkpoint" | "agent_started":
                break
    return None


def _last_resume_source(entries: Sequence[JournalEntry]) -> str | None:
    """Returns what an external trainer's workers were last told to resume from."""
    for entry in reversed(entries):
        if entry["type"] == "checkpoint_given":
            return _describe_source(entry["path"], entry.get("snapshot_step"))
        if entry["type"] == "agent_started":
            break
    return None


def _describe_given(incident: ExplainedIncident) -> str | None:
    return _describe_source(incident["given"], incident["given_snapshot_step"])


def _describe_source(path: str | None, snapshot_step: int | None) -> str | None:
    return f"the snapshot of step {snapshot_step}" if snapshot_step else path


def format_incident(incident: ExplainedIncident) -> Iterator[str]:
    cause = _CAUSE_TEXT.get(incident["cause"], incident["cause"])
    time = format_time(incident["time"])
    step = "" if incident.get("step") is None else f", after step {incident['step']}"
    yield f"{cause} at {time}, in generation {incident['generation']}{step}.\n"
    yield _format_field("culprit", _describe_culprit(incident))
    if fault_domain := FAULT_DOMAIN_TEXT.get(incident.get("blame") or ""):
        yield _format_field("at fault", fault_domain)
    yield _format_field("evidence", incident["evidence"])
    yield _format_field("action", _describe_action(incident))
    if given := _describe_given(incident):
        yield _format_field("given", given)
    if incident["seconds_lost"] is not None:
        steps = incident["steps_lost"]
        repeated = "an unknown number of steps" if steps is None else format_count(steps, "step")
        yield _format_field("cost", f"{incident['seconds_lost']:.1f} s and {repeated}")
        if incident["tier"]:
            source = describe_tier(incident["tier"])
            yield _format_field("resumed", f"step {incident['resumed_from']}, {source}")
    elif incident["restarted"]:
        yield _format_field("cost", "unknown: the new workers have reported no step or collective")
    if incident["kept"]:
        yield _format_field("kept", f"{format_ranks(incident['kept'])}, in the same process")
    for reason, ranks in (incident["replaced"] or {}).items():
        yield _format_field("replaced", f"{format_ranks(ranks)}: {reason}")
    if incident["cause"] == "hang":
        yield "\n`elasticctl stacks --saved` shows each rank's stack at the time of the hang."


def _format_field(name: str, text: object) -> str:
    return f"{name:<10}" + str(text).replace("\n", "\n" + " " * 10)


def _describe_culprit(incident: IncidentEntry) -> str:
    ranks = format_ranks(incident["ranks"]) if incident["ranks"] else None
    node = f"node {incident['node']}" if incident["node"] else None
    machine = f"machine {incident['machine']}" if "machine" in incident else None
    known = [name for name in (ranks, incident.get("gpu"), node, machine) if name]
    return " on ".join(known) or "unknown: the evidence does not point to a rank or node"


def _describe_action(incident: ExplainedIncident) -> str:
    if incident["action"] != "restart":
        return _ACTION_TEXT.get(incident["action"], incident["action"])
    if incident["restarted"]:
        return "the workers were restarted"
    if incident["ended"]:
        return "a restart was planned, but no worker was started again"
    return "a restart is planned, and no worker has started yet"
