"""A small generated data set. Each prompt asks for a category, and the chosen answer is in it.

Every word is chosen and rejected equally often, so a model must read the prompt to exceed chance.
No prompt of `val.jsonl` comes with the same two answers in `train.jsonl`.
`python -m elasticd.trainer.dpo.sample DIR` writes both files.
"""

import contextlib
import errno
import itertools
import json
import random
from pathlib import Path
from typing import Any

SAMPLE_DIR = Path(__file__).parent
TRAIN_FILE = SAMPLE_DIR / "train.jsonl"
VAL_FILE = SAMPLE_DIR / "val.jsonl"

_CATEGORIES = {
    "animal": ("cat", "dog", "fox", "owl", "yak", "hen"),
    "colour": ("red", "blue", "pink", "grey", "teal", "jade"),
    "number": ("one", "two", "six", "ten", "five", "nine"),
}
_QUESTIONS = ("Name one {}:", "Pick any {}:", "Tell me which {}:")
_VAL_ROWS = 120
_WORDS = [word for words in _CATEGORIES.values() for word in words]


def write_sample_data(directory: Path, as_tokens: bool = False) -> None:
    """Raises FileExistsError instead of overwriting a file that has other content.

    With `as_tokens`, an answer is 3 streams of tokens below 32, and the names end in -tokens.jsonl.
    """
    rows: list[dict[str, Any]] = [
        {"prompt": question.format(kind), "chosen": f" {right}", "rejected": f" {wrong}"}
        for kind, other in itertools.permutations(_CATEGORIES, 2)
        for question, right, wrong in itertools.product(
            _QUESTIONS, _CATEGORIES[kind], _CATEGORIES[other]
        )
    ]
    random.Random(0).shuffle(rows)
    if as_tokens:
        rows = [
            row | {side: _encode_answer(row[side]) for side in ("chosen", "rejected")}
            for row in rows
        ]
    suffix = "-tokens.jsonl" if as_tokens else ".jsonl"
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    files = {
        directory / f"val{suffix}": b"".join(lines[:_VAL_ROWS]),
        directory / f"train{suffix}": b"".join(lines[_VAL_ROWS:]),
    }
    for path, content in files.items():
        # Users' own data often has these names. Reading one extra byte detects a longer file.
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if file.read(len(content) + 1) != content:
                raise FileExistsError(errno.EEXIST, f"it has a different {path.name}")
    directory.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)


def _encode_answer(answer: str) -> list[list[int]]:
    word = answer.strip()
    word_id = _WORDS.index(word)
    return [[word_id, ord(letter) - ord("a"), position] for position, letter in enumerate(word)]
