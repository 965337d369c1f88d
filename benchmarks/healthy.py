"""Counts the incidents in a job that has no fault: uneven batches, pauses, a slowdown of all
ranks, and a host that is busy for a quarter of the time. There should be none."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster import Job, c10d
from tests.harness import JOBS, Launcher, busy_host, set_pace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Launcher(folder := Path(name)) as launcher:
        set_pace(folder, restless=3)
        job = Job(launcher, [*c10d(), "--nnodes", 2, "--nproc-per-node", 2], [JOBS / "paced.py"])
        job.start_in_order("ab")
        job.reaches("a")
        for minute in range(args.minutes):
            set_pace(folder, restless=(1, 3, 10, 25)[minute % 4])
            with busy_host():
                time.sleep(15)
            time.sleep(45)
        set_pace(folder, steps=0)
        incidents = job["a"].wait().events("incident")
        print(f"{(folder / 'step-0').read_text()} steps, {len(incidents)} incidents", *incidents)
    sys.exit(bool(incidents))


if __name__ == "__main__":
    main()
