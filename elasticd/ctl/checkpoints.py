"""`elasticctl checkpoints`. Reading checkpoints needs torch, so a subprocess does that."""

import contextlib
import json
import subprocess
from typing import Any

from elasticd.agent.process.environment import helper_argv
from elasticd.agent.snapshots.memory_budget import format_bytes
from elasticd.ctl import client
from elasticd.state.directory import StateDir
from elasticd.text import format_time


def find_checkpoint_dir(state_dir: StateDir) -> str:
    """Returns the running job's checkpoint directory, or else the last one in the journal."""
    with contextlib.suppress(client.DaemonNotRunning):
        if directory := client.status(state_dir)["checkpoint"]["directory"]:
            return directory
    for entry in reversed(client.events(state_dir)):
        if entry["type"] == "checkpoint" and entry["directory"]:
            return entry["directory"]
    raise client.ClientError(
        "the job has saved no checkpoint: name a directory, as in `elasticctl checkpoints DIR`"
    )


def run_tool(request: dict[str, Any]) -> list[dict[str, Any]]:
    argv = [*helper_argv("elasticd.trainer.checkpoint.tool"), json.dumps(request)]
    process = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        raise client.ClientError(f"reading the checkpoints failed: {process.stderr[-500:].strip()}")
    reply = json.loads(process.stdout.splitlines()[-1])
    if "error" in reply:
        raise client.ClientError(reply["error"])
    return list(reply["checkpoints"])


def format_checkpoint(entry: dict[str, Any]) -> str:
    step = entry["step"]
    if "exported" in entry:
        return f"wrote the {entry['tensors']} tensors of step {step} to {entry['exported']}"
    if entry["problem"]:
        return f"step {step:<10}corrupt: {entry['problem']}"
    saved_at = format_time(entry["time"])
    size = format_bytes(entry["bytes"])
    verified = "  verified" if entry["verified"] else ""
    return f"step {step:<10}{saved_at}  {size:>10}  world size {entry['world_size']}{verified}"
