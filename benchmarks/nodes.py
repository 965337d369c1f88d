"""Seconds from losing one of 3 nodes to the next step on the other 2: elasticd beside torchrun."""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.peers import BIN, FORK, FRESH_STORE
from benchmarks.restart import JOB, first_steps
from tests.cluster import Etcd, send
from tests.harness import free_port

GIVE_UP_S = 60
WARM_UP_S = 12
TUNED = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=2,last_call_timeout=1"
LAUNCHERS = {
    "torchrun": ([BIN / "torchrun", "--rdzv-backend=c10d"], FRESH_STORE),
    "torchrun, tuned": ([BIN / "torchrun", "--rdzv-backend=c10d", TUNED, *FORK], FRESH_STORE),
    "elasticd, c10d": ([BIN / "elasticd", "run", "--rdzv-backend=c10d"], {}),
    "elasticd, etcd": ([BIN / "elasticd", "run", "--rdzv-backend=etcd"], {}),
}
# The first node hosts the c10d store, and under elasticd it leads.
FAULTS = {
    "killed node": (2, signal.SIGKILL),
    "killed first node": (0, signal.SIGKILL),
    "frozen node": (2, signal.SIGSTOP),
    "frozen first node": (0, signal.SIGSTOP),
}


def tree(node: subprocess.Popen[bytes]) -> list[psutil.Process]:
    root = psutil.Process(node.pid)
    return [root, *root.children(recursive=True)]


def measure(launcher: str, fault: str) -> float | None:
    command, env = LAUNCHERS[launcher]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        endpoint = f"127.0.0.1:{free_port()}"
        if "etcd" in launcher:
            endpoint = stack.enter_context(Etcd(folder, members=3)).endpoints
        (log := folder / "steps").touch()
        flags = ["--nnodes=2:3", f"--rdzv-endpoint={endpoint}", "--rdzv-id=job", "--max-restarts=5"]
        nodes = []
        for number in range(3):
            node = subprocess.Popen(
                [*command, *flags, JOB, log],
                env=os.environ
                | env
                | {"XDG_STATE_HOME": str(folder), "SLURMD_NODENAME": str(number)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(node.wait)
            stack.callback(lambda node=node: send(tree(node), signal.SIGKILL))
            nodes.append(node)
            time.sleep(0 if number else 4)
        first_steps(log, 3, old=set())
        time.sleep(WARM_UP_S)
        old = set(first_steps(log, 3, old=set()))
        victim, number = FAULTS[fault]
        processes = tree(nodes[victim])
        struck_at = time.monotonic()
        send(processes, number)
        try:
            return max(first_steps(log, 2, old, GIVE_UP_S).values()) - struck_at
        except TimeoutError:
            return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--launchers", nargs="+", choices=LAUNCHERS, default=LAUNCHERS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    args = parser.parse_args()
    for fault in args.faults:
        for launcher in args.launchers:
            times = []
            while len(times) < args.runs and None not in times:
                times.append(measure(launcher, fault))
            result = f"no step within {GIVE_UP_S} s"
            if None not in times:
                result = f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"
            print(f"{fault:<20}{launcher:<20}{result}", flush=True)


if __name__ == "__main__":
    main()
