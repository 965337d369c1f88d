"""`elasticctl why` and `elasticctl stacks`, for people."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from elasticd.agent.core.hangs import name_ranks
from elasticd.journal import Entry
from elasticd.text import count, moment, tier_words

WHOSE = {
    "gpu": "a GPU's",
    "node": "the node's",
    "network": "the network's",
    "storage": "the storage's",
    "user": "the job's own code or settings",
    "peer": "another rank's",
    "none": "nobody's",
}
_WHAT = {
    "crash": "A worker failed",
    "hang": "The job hung",
    "gpu_fault": "A GPU had a fault",
    "node_fault": "A node had a fault",
    "straggler": "A rank was slow",
    "node_lost": "A node was lost",
}
_DONE = {
    "restart": "the workers were restarted",
    "fail": "the job was ended",
    "quarantine": "the node was quarantined: `elasticctl release` takes it back",
    "report": "it was only reported",
}


def last_incident(entries: Sequence[Entry]) -> dict[str, Any] | None:
    at = max((n for n, entry in enumerate(entries) if entry["type"] == "incident"), default=None)
    return None if at is None else with_cost(entries, at)


def with_cost(entries: Sequence[Entry], at: int) -> dict[str, Any]:
    """The incident at that place, and what it cost as far as that is known."""
    incident = entries[at]
    cost: dict[str, Any] = dict.fromkeys(("seconds_lost", "steps_lost", "resumed_from", "tier"))
    start = next((e for e in entries[at:] if e["type"] in ("generation", "job_ended")), {})
    is_its = (
        start.get("generation") == incident["generation"] + 1 and incident.get("action") != "report"
    )
    paths = {key: start.get(key) if is_its else None for key in ("kept", "replaced")}
    later = (entry for entry in entries[at:] if entry["type"] in ("recovered", "job_ended"))
    recovery = next(later, None)
    if recovery and recovery["type"] == "recovered" and incident.get("action") != "report":
        step, resumed = incident.get("step"), recovery.get("step")
        steps = None if step is None or resumed is None else max(0, step - resumed)
        cost = {"seconds_lost": recovery["seconds"], "steps_lost": steps, "resumed_from": resumed}
        cost["tier"] = recovery.get("tier")
    return incident | cost | paths


def why(incident: dict[str, Any]) -> Iterator[str]:
    when = moment(incident["time"])
    step = "" if incident.get("step") is None else f", after step {incident['step']}"
    what = _WHAT.get(incident["cause"], incident["cause"])
    yield f"{what} at {when}, in generation {incident['generation']}{step}.\n"
    parts = [
        incident["ranks"] and name_ranks(incident["ranks"]),
        incident.get("gpu"),
        incident["node"] and f"node {incident['node']}",
    ]
    yield f"culprit   {' on '.join(filter(None, parts)) or 'the evidence names nobody'}"
    if incident.get("blame") in WHOSE:
        yield f"fault     {WHOSE[incident['blame']]}"
    yield "evidence  " + incident["evidence"].replace("\n", "\n          ")
    yield f"action    {_DONE.get(incident['action'], incident['action'])}"
    if (seconds := incident["seconds_lost"]) is not None:
        steps = incident["steps_lost"]
        repeated = "an unknown number of steps" if steps is None else count(steps, "step")
        yield f"cost      {seconds:.1f} s and {repeated}"
        if incident["tier"]:
            yield f"resumed   step {incident['resumed_from']}, {tier_words(incident['tier'])}"
    elif incident["action"] == "restart":
        yield "cost      not known: the job has not been seen to go on since"
    if incident["kept"]:
        yield f"kept      {name_ranks(incident['kept'])}, in the same process"
    for reason, ranks in (incident["replaced"] or {}).items():
        yield f"replaced  {name_ranks(ranks)}: {reason}"
    if incident["cause"] == "hang":
        yield "\n`elasticctl stacks --saved` shows where every rank stood."


def group_stacks(ranks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """By the main thread's stack. The rarest comes first."""
    alike = defaultdict(list)
    for one in sorted(ranks, key=lambda one: one["rank"]):
        frames = one["threads"][0]["frames"] if one["threads"] else []
        alike[repr(_of_the_job(frames)), one["problem"]].append(one)
    return [
        {
            "ranks": [one["rank"] for one in group],
            "nodes": list(dict.fromkeys(one["node"] for one in group)),
            "problem": group[0]["problem"],
            "threads": [{**t, "frames": _of_the_job(t["frames"])} for t in group[0]["threads"]],
        }
        for group in sorted(alike.values(), key=len)
    ]


def stacks(groups: Sequence[dict[str, Any]]) -> Iterator[str]:
    for group in groups:
        problem = f" ({group['problem']})" if group["problem"] else ""
        nodes = ", ".join(group["nodes"][:8]) + (" and more" if group["nodes"][8:] else "")
        yield f"== {name_ranks(group['ranks'])} on {nodes}{problem}"
        # Threads differ between ranks in ways that mean nothing, so only the odd one shows all.
        for thread in group["threads"][: None if len(group["ranks"]) == 1 else 1]:
            yield f"{thread['name']}, most recent call last:"
            for file, line, function in reversed(thread["frames"]):
                yield f"  {file}:{line} in {function}"
        yield ""


def _of_the_job(frames: list[list[Any]]) -> list[list[Any]]:
    return [frame for frame in frames if "/agent/guest/" not in frame[0]]
