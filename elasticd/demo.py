"""`elasticd demo`: three local nodes train a small model through faults, and check the result."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil

from elasticd import client, ctl
from elasticd.state_dir import StateDir
from elasticd.status_table import print_status
from elasticd.text import count

Status = dict[str, Any]

_STEPS = 100
_STEP_S = 0.5  # or the job would be over before a node could come back
_GOOD_ACCURACY = 0.7
_TOLERANCE = 1e-4
_PATIENCE_S = 600
_DATA = Path(__file__).parent / "trainer" / "dpo" / "sample"


class DemoFailed(Exception):
    pass


class _Job(contextlib.AbstractContextManager["_Job"]):
    def __init__(self, folder: Path, launcher_flags: str, step_s: float) -> None:
        self._folder = folder
        self._flags = [
            *f"{launcher_flags} --metrics-addr off -m elasticd.trainer.dpo --model tiny".split(),
            *f"--max_iters {_STEPS} --step_save_iters 5 --min_step_seconds {step_s}".split(),
            *("--out_dir", str(folder), "--data_dir", str(_DATA)),
            *("--train_filename", "train.jsonl", "--val_filename", "val.jsonl"),
        ]
        self.agents: dict[str, subprocess.Popen[bytes]] = {}

    def home(self, node: str) -> StateDir:
        return StateDir(self._folder / node)

    def start(self, node: str, speaks: bool = False) -> None:
        own = ["--node-name", node, "--state-dir", str(self.home(node).path)]
        env = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": "",  # the CPU repeats bit for bit
            "OMP_NUM_THREADS": "1",  # the nodes share the cores
            "XDG_CONFIG_HOME": str(self._folder),  # so that the agents' secret is removed too
        }
        self.agents[node] = subprocess.Popen(
            [sys.executable, "-m", "elasticd", "run", *own, *self._flags],
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=None if speaks else subprocess.DEVNULL,
        )

    def wait_for(self, node: str, reached: Callable[[Status], object]) -> Status:
        deadline = time.monotonic() + _PATIENCE_S
        while self.agents[node].poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(client.NotRunning):
                if reached(status := client.status(self.home(node))):
                    return status
            time.sleep(0.1)
        raise DemoFailed("the job ended or stalled too early")

    def goes_on(self, before: Status, nodes: int) -> Status:
        def reached(status: Status) -> bool:
            job, old = status["job"], before["job"]
            restarted = job["generation"] > old["generation"] and job["world_size"] == nodes
            return bool(restarted and (job["step"] or 0) > old["step"] + 5)

        return self.wait_for("b", reached)

    def finish(self) -> None:
        for node, agent in self.agents.items():
            if agent.wait(_PATIENCE_S) != 0:
                raise DemoFailed(f"node {node} ended with status {agent.returncode}")

    def lines(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self._folder / name).read_text().splitlines()]

    def __exit__(self, *_: object) -> None:
        for agent in self.agents.values():
            agent.kill()  # its workers go with it
            agent.wait()


def main(argv: list[str]) -> int:
    argparse.ArgumentParser("elasticd demo", description=__doc__).parse_args(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="elasticd-demo-") as folder:
            return 0 if _show(Path(folder)) else 1
    except (DemoFailed, client.ClientError, subprocess.TimeoutExpired) as error:
        print(f"elasticd: the demo failed: {error}", file=sys.stderr)
        return 1


def _show(folder: Path) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as free:
        meet = f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free.getsockname()[1]}"
    meet += " --rdzv-id demo --rdzv-conf last_call_timeout=60"
    _say(f"Training a tiny GPT with DPO on 3 nodes, for {_STEPS} steps. This is node b's console")
    with _Job(folder / "disturbed", meet, _STEP_S) as disturbed:
        _disturb(disturbed)
        disturbed.finish()
    _say("Training again without a fault, to compare")
    with _Job(folder / "undisturbed", "--nproc-per-node 3", 0) as undisturbed:
        undisturbed.start("alone")
        undisturbed.finish()
    return _check(disturbed, undisturbed)


def _disturb(job: _Job) -> None:
    job.start("a")
    job.wait_for("a", lambda status: status["job"]["leader"])
    job.start("b", speaks=True)
    job.start("c")
    status = job.wait_for("b", _is_warm)
    _say(f"Killing the worker on node c at step {status['job']['step']}")
    _worker_on("c", status).kill()
    status = job.goes_on(status, nodes=3)
    _say(f"Making the worker on node b hang, with SIGSTOP, at step {status['job']['step']}")
    _worker_on("b", status).suspend()
    status = job.goes_on(status, nodes=3)
    _say("elasticctl why")
    ctl.main(["--state-dir", str(job.home("b").path), "why"])
    _say(
        f"Killing node a, which leads the job and hosts its store, at step {status['job']['step']}"
    )
    job.agents["a"].kill()
    job.agents["a"].wait()
    status = job.goes_on(status, nodes=2)
    _say("elasticctl status")
    print_status(status)
    _say("Starting node a again")
    job.start("a")
    job.goes_on(status, nodes=3)


def _worker_on(name: str, status: Status) -> psutil.Process:
    (worker,) = next(node["workers"] for node in status["nodes"] if node["name"] == name)
    return psutil.Process(worker["pid"])


def _is_warm(status: Status) -> bool:
    warm = all(node["restart"] and node["restart"]["warm"] for node in status["nodes"])
    return warm and (status["job"]["step"] or 0) >= 10


def _check(disturbed: _Job, undisturbed: _Job) -> bool:
    events = client.events(disturbed.home("b"))
    blamed = [(event["cause"], event["node"]) for event in events if event["type"] == "incident"]
    costs = [f"{event['seconds']:.2f} s" for event in events if event["type"] == "recovered"]
    steps, expected = disturbed.lines("metrics.jsonl"), undisturbed.lines("metrics.jsonl")
    errors = [abs(step["loss"] - expected[step["step"] - 1]["loss"]) for step in steps]
    sizes = [step["world_size"] for step in steps]
    accuracy = disturbed.lines("eval.jsonl")[-1]["rewards/accuracies"]
    repeated = count(len(steps) - _STEPS, "repeated step")
    checks = {
        "each fault is one incident, and blames the right node": (
            blamed == [("crash", "c"), ("hang", "b"), ("node_lost", "a")]
        ),
        f"they cost {', '.join(costs)} and {repeated}": len(costs) == len(blamed),
        "the job went from 3 nodes to 2 and back": [size for size, _ in groupby(sizes)]
        == [3, 2, 3],
        "every step had the samples that it has without a fault": all(
            step["sample_ids"] == expected[step["step"] - 1]["sample_ids"] for step in steps
        ),
        "the losses are bit for bit the same until the job shrank": not any(
            errors[: sizes.index(2)]
        ),
        f"after that, they differ by {max(errors):.0e} at most": max(errors) <= _TOLERANCE,
        f"held-out accuracy is {accuracy:.2f}, where chance is 0.50": accuracy >= _GOOD_ACCURACY,
    }
    _say("Checking the result")
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':<7}{claim}")
    return all(checks.values())


def _say(text: str) -> None:
    print(f"\n== {text}", flush=True)
