import argparse
from pathlib import Path

from elasticd.trainer.dpo import sample

parser = argparse.ArgumentParser("python -m elasticd.trainer.dpo.sample")
parser.add_argument("folder", type=Path, help="where to write train.jsonl and val.jsonl")
sample.write(parser.parse_args().folder)
