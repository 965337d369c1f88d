"""The command that writes the sample data set."""

import argparse
from pathlib import Path

from elasticd.trainer.dpo import sample

parser = argparse.ArgumentParser("python -m elasticd.trainer.dpo.sample")
parser.add_argument("directory", type=Path, help="where to write train.jsonl and val.jsonl")
parser.add_argument(
    "--tokens",
    action="store_true",
    help="write train-tokens.jsonl and val-tokens.jsonl instead, for elasticd.trainer.dpo.pack",
)
args = parser.parse_args()
try:
    sample.write_sample_data(args.directory, args.tokens)
except OSError as error:
    problem = f"cannot write in {args.directory} ({error.strerror})"
    parser.exit(2, f"error: {problem}: choose another directory\n")
