"""Journal entries in plain words, for the daemon's console and `elasticctl events`."""

from elasticd.journal import Entry
from elasticd.text import count, printable

_ACTIONS = {"restart": "restarting", "fail": "ending the job", "quarantine": "giving the node up"}


def narrate(entry: Entry) -> str:
    return printable(_words(entry))


def _words(entry: Entry) -> str:
    generation = entry["generation"]
    match entry:
        case {"type": "agent_started", "job": job, "state_dir": state_dir}:
            return f"job {job}: logs and journal are in {state_dir}"
        case {"type": "generation", "world_size": size, "start": start}:
            why = f" ({entry['cold_reason']})" if entry.get("cold_reason") else ""
            return f"generation {generation}: {count(size, 'worker')} started {start}{why}"
        case {"type": "incident", "evidence": str(evidence), "action": str(action)}:
            summary, *detail = evidence.split("\n")
            head = f"generation {generation}: {summary}; {_ACTIONS.get(action, action)}"
            return "\n    ".join([head, *detail])
        case {"type": "recovered", "seconds": seconds}:
            resumed = "" if entry.get("step") is None else f", from step {entry['step']}"
            return f"generation {generation}: under way {seconds:.2f} s after the fault{resumed}"
        case {"type": "checkpoint", "step": step}:
            return f"saved the checkpoint of step {step}"
        case {"type": "checkpoint_failed", "step": step, "reason": reason}:
            return f"step {step} was not saved: {reason}"
        case {"type": "job_ended", "state": state, "reason": reason}:
            return f"job {state}: {reason}"
    return str(entry["type"])
