"""Compares snapshots and restores on 2 ranks with a bare copy and with DCP."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.harness import Launcher, read_lines

JOB = Path(__file__).with_name("snapshot_job.py")
RATIOS = (
    ("snapshot", "bare copy"),
    ("snapshot", "dcp.async_save"),
    ("restore", "dcp.load"),
    ("restore, fresh optimizer", "dcp.load, fresh optimizer"),
    ("memory bytes", "state bytes"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", nargs="+", type=float, default=[0.3, 1, 3])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for gib in args.gib:
        with tempfile.TemporaryDirectory() as name, Launcher(directory := Path(name)) as launcher:
            agent = launcher.start("--max-restarts", args.rounds, JOB, gib, args.rounds, workers=2)
            assert agent.process.wait() == 0, agent.stderr
            assert {event["tier"] for event in agent.events("restored")} == {"memory"}
            values = defaultdict(list)
            for what, value in read_lines(directory / "results.jsonl"):
                values[what].append(value)
        print(f"{gib:g} GiB")
        for pair in RATIOS:
            ours, theirs = (statistics.median(values[what]) for what in pair)
            print(
                f"  {pair[0]} {ours:.4g} / {pair[1]} {theirs:.4g} = {ours / theirs:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
