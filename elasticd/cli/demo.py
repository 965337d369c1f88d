"""`elasticd demo`: trains a small model through faults on three nodes, and checks the result."""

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

from elasticd.agent.core.status_document import StatusDocument
from elasticd.ctl import client, parser
from elasticd.ctl.views.status_table import print_status
from elasticd.state.directory import StateDir
from elasticd.text import format_count

_STEPS = 100
_MIN_STEP_S = 0.5  # otherwise the job would end before a killed node could rejoin
_MIN_ACCURACY = 0.7
_LOSS_TOLERANCE = 1e-4
_TIMEOUT_S = 600
_SAMPLE_DATA_DIR = Path(__file__).parents[1] / "trainer" / "dpo" / "sample"


class DemoFailed(Exception):
    pass


class _DemoJob(contextlib.AbstractContextManager["_DemoJob"]):
    """The agents of one DPO run on this host. Leaving the context kills them."""

    def __init__(self, directory: Path, launcher_flags: str, step_s: float) -> None:
        self._directory = directory
        self._flags = [
            *f"{launcher_flags} --metrics-addr off -m elasticd.trainer.dpo --model tiny".split(),
            *f"--max_iters {_STEPS} --step_save_iters 5 --min_step_seconds {step_s}".split(),
            *("--out_dir", str(directory), "--data_dir", str(_SAMPLE_DATA_DIR)),
            *("--train_filename", "train.jsonl", "--val_filename", "val.jsonl"),
        ]
        self.agents: dict[str, subprocess.Popen[bytes]] = {}

    def state_dir(self, node: str) -> StateDir:
        return StateDir(self._directory / node)

    def start_agent(self, node: str, shows_console: bool = False) -> None:
        node_flags = ["--node-name", node, "--state-dir", str(self.state_dir(node).path)]
        env = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": "",  # results on the CPU are reproducible bit for bit
            "OMP_NUM_THREADS": "1",  # the nodes share the cores
            "XDG_CONFIG_HOME": str(self._directory),  # so that the agents' secret is removed too
        }
        self.agents[node] = subprocess.Popen(
            [sys.executable, "-m", "elasticd", "run", *node_flags, *self._flags],
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=None if shows_console else subprocess.DEVNULL,
        )

    def wait_for(self, node: str, reached: Callable[[StatusDocument], object]) -> StatusDocument:
        deadline = time.monotonic() + _TIMEOUT_S
        while self.agents[node].poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(client.DaemonNotRunning):
                if reached(status := client.status(self.state_dir(node))):
                    return status
            time.sleep(0.1)
        raise DemoFailed(f"node {node} exited or stalled before the next stage of the demo")

    def wait_for_recovery(self, before: StatusDocument, nodes: int) -> StatusDocument:
        def reached(status: StatusDocument) -> bool:
            job, old = status["job"], before["job"]
            restarted = job["generation"] > old["generation"] and job["world_size"] == nodes
            return bool(restarted and (job["step"] or 0) > (old["step"] or 0) + 5)

        return self.wait_for("b", reached)

    def wait_for_exit(self) -> None:
        for node, agent in self.agents.items():
            if agent.wait(_TIMEOUT_S) != 0:
                raise DemoFailed(f"node {node} exited with status {agent.returncode}")

    def read_jsonl(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self._directory / name).read_text().splitlines()]

    def __exit__(self, *_: object) -> None:
        for agent in self.agents.values():
            agent.kill()  # the workers end with their agent
            agent.wait()


def main(argv: list[str]) -> int:
    description = "Train a small model through faults on three local nodes, and check the result."
    argparse.ArgumentParser("elasticd demo", description=description).parse_args(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="elasticd-demo-") as directory:
            return 0 if _run_demo(Path(directory)) else 1
    except (DemoFailed, client.ClientError, subprocess.TimeoutExpired) as error:
        print(f"elasticd: the demo failed: {error}", file=sys.stderr)
        return 1


def _run_demo(directory: Path) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = (
        f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id demo "
        "--rdzv-conf last_call_timeout=60"
    )
    _print_heading(
        f"Training a tiny GPT with DPO on 3 nodes, for {_STEPS} steps. This is node b's console"
    )
    with _DemoJob(directory / "faulty", flags, _MIN_STEP_S) as faulty:
        _inject_faults(faulty)
        faulty.wait_for_exit()
    _print_heading("Training again without a fault, to compare")
    with _DemoJob(directory / "baseline", "--nproc-per-node 3", 0) as baseline:
        baseline.start_agent("alone")
        baseline.wait_for_exit()
    return _check_results(faulty, baseline)


def _inject_faults(job: _DemoJob) -> None:
    job.start_agent("a")
    job.wait_for("a", lambda status: status["job"]["leader"])
    job.start_agent("b", shows_console=True)
    job.start_agent("c")
    status = job.wait_for("b", _is_ready_for_faults)
    _print_heading(f"Killing the worker on node c at step {status['job']['step']}")
    _find_worker("c", status).kill()
    status = job.wait_for_recovery(status, nodes=3)
    _print_heading(
        f"Making the worker on node b hang, with SIGSTOP, at step {status['job']['step']}"
    )
    _find_worker("b", status).suspend()
    status = job.wait_for_recovery(status, nodes=3)
    _print_heading("elasticctl why")
    parser.main(["--state-dir", str(job.state_dir("b").path), "why"])
    _print_heading(
        f"Killing node a, the leader and rendezvous host, at step {status['job']['step']}"
    )
    job.agents["a"].kill()
    job.agents["a"].wait()
    status = job.wait_for_recovery(status, nodes=2)
    _print_heading("elasticctl status")
    print_status(status)
    _print_heading("Starting node a again")
    job.start_agent("a")
    job.wait_for_recovery(status, nodes=3)


def _find_worker(name: str, status: StatusDocument) -> psutil.Process:
    (worker,) = next(node["workers"] for node in status["nodes"] if node["name"] == name)
    return psutil.Process(worker["pid"])


def _is_ready_for_faults(status: StatusDocument) -> bool:
    warm = all(node["restart"] and node["restart"]["warm"] for node in status["nodes"])
    return warm and (status["job"]["step"] or 0) >= 10


def _check_results(faulty: _DemoJob, baseline: _DemoJob) -> bool:
    events = client.events(faulty.state_dir("b"))
    blamed = [(event["cause"], event["node"]) for event in events if event["type"] == "incident"]
    costs = [f"{event['seconds']:.2f} s" for event in events if event["type"] == "recovered"]
    steps = faulty.read_jsonl("metrics.jsonl")
    expected = baseline.read_jsonl("metrics.jsonl")
    errors = [abs(step["loss"] - expected[step["step"] - 1]["loss"]) for step in steps]
    sizes = [step["world_size"] for step in steps]
    accuracy = faulty.read_jsonl("eval.jsonl")[-1]["rewards/accuracies"]
    repeated = format_count(len(steps) - _STEPS, "repeated step")
    size_changes = [size for size, _ in groupby(sizes)]
    has_same_samples = all(
        step["sample_ids"] == expected[step["step"] - 1]["sample_ids"] for step in steps
    )
    errors_before_resize = errors[: sizes.index(2)]
    checks = {
        "each fault is one incident, and blames the right node": (
            blamed == [("crash", "c"), ("hang", "b"), ("node_lost", "a")]
        ),
        f"they cost {', '.join(costs)} and {repeated}": len(costs) == len(blamed),
        "the job went from 3 nodes to 2 and back": size_changes == [3, 2, 3],
        "every step had the samples that it has without a fault": has_same_samples,
        "the losses are bit for bit the same until the job shrank": not any(errors_before_resize),
        f"after that, they differ by {max(errors):.0e} at most": max(errors) <= _LOSS_TOLERANCE,
        f"held-out accuracy is {accuracy:.2f}, where chance is 0.50": accuracy >= _MIN_ACCURACY,
    }
    _print_heading("Checking the result")
    for description, passed in checks.items():
        print(f"{'ok' if passed else 'FAILED':<7}{description}")
    return all(checks.values())


def _print_heading(text: str) -> None:
    print(f"\n== {text}", flush=True)
