"""`elasticctl checkpoints`. The work needs torch, and so has a process of its own."""

import contextlib
import json
import subprocess
from typing import Any

from elasticd.agent.process.environment import helper_argv
from elasticd.agent.snapshots.memory_budget import format_bytes
from elasticd.ctl import client
from elasticd.state.directory import StateDir
from elasticd.text import format_time


def find_checkpoint_dir(home: StateDir) -> str:
    with contextlib.suppress(client.DaemonNotRunning):
        if directory := client.status(home)["checkpoint"]["directory"]:
            return str(directory)
    saves = [entry for entry in client.events(home) if entry["type"] == "checkpoint"]
    saves = [entry for entry in saves if entry["directory"]]
    if not saves:
        raise client.ClientError("the job has saved no checkpoint: name a directory")
    return str(saves[-1]["directory"])


def run_tool(request: dict[str, Any]) -> list[dict[str, Any]]:
    argv = [*helper_argv("elasticd.trainer.checkpoint.tool"), json.dumps(request)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise client.ClientError(f"reading the checkpoints failed: {done.stderr[-500:].strip()}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise client.ClientError(answer["error"])
    return list(answer["checkpoints"])


def format_checkpoint(entry: dict[str, Any]) -> str:
    if "exported" in entry:
        return (
            f"wrote the {entry['tensors']} tensors of step {entry['step']} to {entry['exported']}"
        )
    if entry["problem"]:
        return f"step {entry['step']:<10}damaged: {entry['problem']}"
    when = format_time(entry["time"])
    about = f"{when}  {format_bytes(entry['bytes']):>10}  world size {entry['world_size']}"
    return f"step {entry['step']:<10}{about}{'  verified' if entry['verified'] else ''}"
