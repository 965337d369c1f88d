"""The time that TRL's stock SFT script loses to a kill every 30 s, and the cost without faults.

The peer is tuned torchrun with the Trainer's own resume, at each of several `save_steps`. Time is
lost if it did not go to new steps at the rate of plain torchrun, which saves every 500 steps.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import goodput, peers, results
from tests import frameworks, tiny_models
from tests.harness import read_lines, wait_until

JOB = Path(__file__).with_name("trl_job.py")
MODEL_SIZES = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 48}
KILL_EVERY_S = 30
TURN_WITHOUT_FAULTS_S = 4
START_UP_STEPS = 40  # by then, the fork server has finished its imports


def trl_job(peer: peers.Peer, inputs: Path, sleep_s: float, *flags: object) -> goodput.Start:
    command = [JOB, "--model_name_or_path", inputs / "model", "--dataset_name", inputs / "data"]
    command += ["--output_dir", "out", "--max_steps", 10**5, "--save_total_limit", 2]
    command += ["--per_device_train_batch_size", 2, "--use_cpu", "--ddp_backend", "gloo"]
    command += ["--bf16", "false", "--disable_tqdm", "true", *flags]
    env = peer.env | frameworks.offline_environment(inputs) | {"SLEEP_S": str(sleep_s)}
    return goodput.one_node(peers.Peer(peer.program, peer.argv, env), lambda folder: command)


def lost_seconds(
    start: goodput.Start, base: goodput.Trainer, turns: int, seconds: float, has_kills: bool
) -> list[float]:
    """Returns the time lost in each turn, at the rate that `base` had before and after it."""
    lost = []
    with goodput.started(start) as trainer:
        before = base.turn(goodput.BASE_S)
        for number in range(turns):
            steps, elapsed_s = trainer.turn(seconds, number if has_kills else None)
            after = base.turn(goodput.BASE_S)
            lost.append((elapsed_s - steps / goodput.rate([before, after])) * seconds / elapsed_s)
            before = after
    return lost


def start_up_seconds(start: goodput.Start) -> float:
    """Returns the time from the launch to the end of the first steps."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, start(Path(name)):
        wait_until(lambda: len(read_lines(Path(name, "run/metrics.jsonl"))) >= START_UP_STEPS)
        return time.monotonic() - began


def report(name: str, lost: Sequence[float], seconds: float) -> float:
    """Prints the time lost in each turn, and returns the mean."""
    mean_s = sum(lost) / len(lost)
    turns = " ".join(f"{value:.2f}" for value in lost)
    print(f"{name}: {mean_s:.2f} s of {seconds} s, {mean_s / seconds:.1%} ({turns})", flush=True)
    return mean_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--turns", type=int, default=12, help="without faults")
    parser.add_argument("--save-steps", type=int, nargs="*", default=[2, 4, 8], help="the peer's")
    parser.add_argument("--sleep", type=float, default=0.3, help="seconds in each step")
    args = parser.parse_args()
    ours = peers.LAUNCHERS["elasticd"]
    ours = peers.Peer(ours.program, [*ours.argv, "--profile", "huggingface"], ours.env)
    tuned = peers.LAUNCHERS["torchrun, tuned"]

    with tempfile.TemporaryDirectory() as name:
        inputs = Path(name)
        tiny_models.make(inputs / "model", **MODEL_SIZES)
        frameworks.make_dataset(inputs / "data", "sft", count=528)
        jobs = {"elasticd": trl_job(ours, inputs, args.sleep)}
        for steps in args.save_steps:
            jobs[f"torchrun, tuned, every {steps}"] = trl_job(
                tuned, inputs, args.sleep, "--save_steps", steps
            )
        plain = trl_job(peers.PLAIN_TORCHRUN, inputs, args.sleep)
        lost = {}
        with goodput.started(plain) as base:
            if args.turns:
                cost = lost_seconds(
                    jobs["elasticd"], base, args.turns, TURN_WITHOUT_FAULTS_S, False
                )
                report("elasticd without faults", cost, TURN_WITHOUT_FAULTS_S)
            for name, start in jobs.items() if args.kills else ():
                turns = lost_seconds(start, base, args.kills, KILL_EVERY_S, True)
                lost[name] = [report(name, turns, KILL_EVERY_S)]
        if args.turns:
            for name, start in (("elasticd", jobs["elasticd"]), ("torchrun", plain)):
                print(
                    f"{name}: {start_up_seconds(start):.1f} s to step {START_UP_STEPS}", flush=True
                )
    if lost:
        results.record("TRL's SFT script: time lost to a kill every 30 s", "s", lost)


if __name__ == "__main__":
    main()
