"""A small generated data set. Asked for a kind of thing, the chosen answer is of that kind.

Every word is chosen and rejected equally often, so a model must read the prompt to beat chance.
No prompt of `val.jsonl` comes with the same two answers in `train.jsonl`.
`python -m elasticd.trainer.dpo.sample DIR` writes both files.
"""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent
TRAIN = FOLDER / "train.jsonl"
VAL = FOLDER / "val.jsonl"

_KINDS = {
    "animal": ("cat", "dog", "fox", "owl", "yak", "hen"),
    "colour": ("red", "blue", "pink", "grey", "teal", "jade"),
    "number": ("one", "two", "six", "ten", "five", "nine"),
}
_QUESTIONS = ("Name one {}:", "Pick any {}:", "Tell me which {}:")
_HELD_OUT = 120


def write(folder: Path) -> None:
    rows = [
        {"prompt": question.format(kind), "chosen": f" {right}", "rejected": f" {wrong}"}
        for kind, other in itertools.permutations(_KINDS, 2)
        for question, right, wrong in itertools.product(_QUESTIONS, _KINDS[kind], _KINDS[other])
    ]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in ((VAL.name, rows[:_HELD_OUT]), (TRAIN.name, rows[_HELD_OUT:])):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in part))
