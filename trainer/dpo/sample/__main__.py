import argparse
from pathlib import Path

from elasticd.trainer.dpo import sample

parser = argparse.ArgumentParser("python -m elasticd.trainer.dpo.sample")
parser.add_argument("folder", type=Path, help="where to write train.jsonl and val.jsonl")
parser.add_argument("--tokens", action="store_true", help="as a source for token pairs")
args = parser.parse_args()
folder = args.folder
try:
    sample.write_sample_data(folder, args.tokens)
except OSError as error:
    parser.exit(2, f"error: cannot write in {folder} ({error.strerror}): choose another folder\n")
