"""Journal entries in plain words, for the daemon's console and `elasticctl events`."""

from elasticd.state.journal import JournalEntry
from elasticd.text import describe_tier, escape_controls, format_count

_ACTION_TEXT = {
    "restart": "restarting",
    "fail": "ending the job",
    "quarantine": "quarantining the node",
    "report": "only reported",
}


def format_event(entry: JournalEntry) -> str:
    return escape_controls(_describe_event(entry))


def _describe_event(entry: JournalEntry) -> str:
    generation = entry["generation"]
    match entry:
        case {"type": "agent_started", "job": job, "state_dir": state_dir}:
            return f"{f'job {job}' if job else 'no job'}: logs and journal are in {state_dir}"
        case {"type": "generation", "world_size": size, "start": start}:
            why = f" ({entry['cold_reason']})" if entry.get("cold_reason") else ""
            where = f" on {entry['node_count']} nodes" if entry.get("node_count", 1) != 1 else ""
            kept = entry.get("kept_count", 0)
            how = f"{kept} kept their process, and {size - kept} started {start}"
            how = how if kept else f"{format_count(size, 'worker')} started {start}"
            return f"generation {generation}: {how}{where}{why}"
        case {"type": "incident", "evidence": str(evidence), "action": str(action)}:
            summary, *detail = evidence.split("\n")
            is_placed = entry.get("node") and entry.get("cause") != "node_lost"
            where = f" on {entry['node']}" if is_placed else ""
            head = f"generation {generation}{where}: {summary}; {_ACTION_TEXT.get(action, action)}"
            return "\n    ".join([head, *detail])
        case {"type": "recovered", "seconds": float(seconds)}:
            resumed = "" if entry.get("step") is None else f", at step {entry['step']}"
            resumed += f" {describe_tier(entry['tier'])}" if entry.get("tier") else ""
            return f"generation {generation}: under way {seconds:.2f} s after the fault{resumed}"
        case {"type": "restored", "step": step, "tier": str(tier)}:
            return f"generation {generation}: restored step {step} {describe_tier(tier)}"
        case {"type": "checkpoint_given", "path": None}:
            return f"generation {generation}: arguments as given, since this run has no checkpoint"
        case {"type": "checkpoint_given", "path": path}:
            step = "" if entry.get("step") is None else f" (step {entry['step']})"
            return f"generation {generation}: resuming from {path}{step}"
        case {"type": "checkpoint", "step": None, "directory": path}:
            return f"saved {path}"
        case {"type": "checkpoint", "step": step}:
            return f"saved the checkpoint of step {step}"
        case {"type": "checkpoint_failed", "step": step, "reason": reason}:
            return f"step {step} was not saved: {reason}"
        case {"type": "rescued", "step": step, "directory": directory}:
            return f"saved step {step} in {directory}"
        case {"type": "rescue_failed", "directory": directory, "reason": reason}:
            return f"nothing was saved in {directory}: {reason}"
        case {"type": "stop_refused", "step": step, "reason": reason}:
            return f"not stopping, since step {step} is only in memory: {reason}"
        case {"type": "nodes_joined", "count": int(joined), "nodes": list(names)}:
            more = f" and {joined - len(names)} more" if joined > len(names) else ""
            return f"joined: {', '.join(map(str, names))}{more}"
        case {"type": "node_left", "node": node, "reason": reason}:
            return f"node {node} has left: {reason}"
        case {"type": "code_changed", "files": list(files), "count": int(changed)}:
            more = f" and {changed - len(files)} more" if changed > len(files) else ""
            paths = ", ".join(map(str, files))
            return f"generation {generation} runs code that has changed: {paths}{more}"
        case {"type": "notice", "text": text}:
            return str(text)
        case {"type": "finding", "node": node, "text": text}:
            return f"on {node}: {text}"
        case {"type": "suspect", "starting": True, "seconds": seconds, "text": text}:
            return f"after {seconds:.0f} s, {text}"
        case {"type": "suspect", "seconds": seconds, "text": text}:
            return f"no progress for {seconds:.0f} s, which is not yet a hang: {text}"
        case {"type": "quarantined" | "released" as what, "node": node, "reason": reason}:
            return f"node {node} is {what}: {reason}"
        case {"type": "growing", "node_count": nodes}:
            return f"growing to {nodes} nodes"
        case {"type": "waiting", "reason": reason, "seconds": float(seconds)}:
            return f"waiting up to {seconds:g} s: the job {reason}"
        case {"type": "config_reloaded", "restarts": restarts}:
            return "the config is reloaded" + (": this node restarts for it" if restarts else "")
        case {"type": "config_refused", "reason": reason}:
            return f"keeping the old config: {reason}"
        case {"type": "paused", "reason": reason}:
            return f"paused by {reason}"
        case {"type": "trouble", "reason": reason}:
            return str(reason)
        case {"type": "agent_ended", "reason": reason}:
            return f"this node is leaving the job: {reason}"
        case {"type": "job_ended", "state": state, "reason": reason}:
            return f"job {state}: {reason}"
    return str(entry["type"])
