"""Measures how the DPO trainer's data preparation time and peak memory grow with the file."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.dpo import MIXES, trainer_argv, watch, write_pairs
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.data import dataset, text_pairs
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[20_000, 200_000])
    for count in parser.parse_args().pairs:
        with tempfile.TemporaryDirectory() as name:
            source, run = Path(name, "pairs.jsonl"), Path(name, "run")
            write_pairs(source, count, MIXES["even"])
            began = time.monotonic()
            pairs = text_pairs.TextPairFile(source, ByteTokenizer(), dataset.LengthLimits(1024))
            text_pairs.build_cache(
                pairs, Path(name, "cache"), Path(name, "work"), StartupCollectives()
            )
            seconds = time.monotonic() - began
            # This run prepares the data again, so that the peak includes the preparation.
            _, peak = watch(
                trainer_argv(run, "--model tiny --block_size 1024 --max_iters 20 --shuffle_data 0"),
                run,
            )
            size = source.stat().st_size
        print(f"{count} pairs, {size >> 20} MiB: {seconds:.2f} s, {peak >> 20} MiB at the peak")


if __name__ == "__main__":
    main()
