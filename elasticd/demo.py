"""`elasticd demo`: trains a small model through a killed worker, and checks the result."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from elasticd import client
from elasticd.state_dir import StateDir
from elasticd.status_table import print_status
from elasticd.text import count

_STEPS = 100
_KILL_AT_STEP = 35
_GOOD_ACCURACY = 0.7
_PATIENCE_S = 600
_DATA = Path(__file__).parent / "trainer" / "dpo" / "sample"


class DemoFailed(Exception):
    pass


class _Run:
    def __init__(self, folder: Path, quiet: bool) -> None:
        self.folder = folder
        self.home = StateDir(folder / "state")
        launcher = f"run --nproc-per-node 2 --metrics-addr off{' --redirects 1' if quiet else ''}"
        trainer = f"--model tiny --max_iters {_STEPS} --step_save_iters 5"
        self.process = subprocess.Popen(
            [
                *(sys.executable, "-m", "elasticd", *launcher.split()),
                *(
                    "--state-dir",
                    str(self.home.path),
                    "-m",
                    "elasticd.trainer.dpo",
                    *trainer.split(),
                ),
                *("--out_dir", str(folder), "--data_dir", str(_DATA)),
                *("--train_filename", "train.jsonl", "--val_filename", "val.jsonl"),
            ],
            # On the CPU, so that it runs anywhere and repeats bit for bit.
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        )

    def wait_for(self, reached: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        deadline = time.monotonic() + _PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(client.NotRunning):
                status = client.status(self.home)
                if reached(status["job"]):
                    return status
            time.sleep(0.05)
        raise DemoFailed("the job ended or stalled too early")

    def finish(self) -> None:
        if self.process.wait(_PATIENCE_S) != 0:
            raise DemoFailed(f"the job ended with status {self.process.returncode}")

    def weights(self) -> bytes:
        return (self.folder / "final" / "model.safetensors").read_bytes()

    def lines(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


def main(argv: list[str]) -> int:
    argparse.ArgumentParser("elasticd demo", description=__doc__).parse_args(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="elasticd-demo-") as folder:
            return 0 if _show(Path(folder)) else 1
    except (DemoFailed, client.ClientError, subprocess.TimeoutExpired) as error:
        print(f"elasticd: the demo failed: {error}", file=sys.stderr)
        return 1


def _show(folder: Path) -> bool:
    _say(f"Training a tiny GPT with DPO on 2 workers, for {_STEPS} steps")
    with _started(folder / "disturbed") as disturbed:
        status = disturbed.wait_for(lambda job: (job["step"] or 0) >= _KILL_AT_STEP)
        pid, step = status["nodes"][0]["workers"][1]["pid"], status["job"]["step"]
        _say(f"Killing rank 1 (process {pid}) at step {step}")
        psutil.Process(pid).send_signal(signal.SIGKILL)
        status = disturbed.wait_for(lambda job: job["restarts"] and (job["step"] or 0) > step)
        _say("elasticctl status")
        print_status(status)
        print(flush=True)
        disturbed.finish()
    _say("Training again without a fault, to compare")
    with _started(folder / "undisturbed", quiet=True) as undisturbed:
        undisturbed.finish()
    return _check(disturbed, undisturbed)


def _check(disturbed: _Run, undisturbed: _Run) -> bool:
    events = client.events(disturbed.home)
    blamed = [event["ranks"] for event in events if event["type"] == "incident"]
    recoveries = [event["seconds"] for event in events if event["type"] == "recovered"]
    repeated = len(disturbed.lines("metrics.jsonl")) - _STEPS
    accuracy = disturbed.lines("eval.jsonl")[-1]["rewards/accuracies"]
    checks = {
        "one incident, and it blames rank 1": blamed == [[1]],
        f"the kill cost {sum(recoveries):.2f} s and {count(repeated, 'repeated step')}": (
            len(recoveries) == 1 and repeated < _KILL_AT_STEP
        ),
        "the weights are bit for bit those of the run without a fault": (
            disturbed.weights() == undisturbed.weights()
        ),
        f"held-out accuracy is {accuracy:.2f}, where chance is 0.50": accuracy >= _GOOD_ACCURACY,
    }
    _say("Checking the result")
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':<7}{claim}")
    return all(checks.values())


@contextlib.contextmanager
def _started(folder: Path, quiet: bool = False) -> Iterator[_Run]:
    run = _Run(folder, quiet)
    try:
        yield run
    finally:
        run.process.kill()  # its workers go with it
        run.process.wait()


def _say(text: str) -> None:
    print(f"\n== {text}", flush=True)
