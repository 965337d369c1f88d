"""Example rows, and functions that write them to a file and read the pairs back."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet

from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.data import dataset, text_pairs
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer

ROWS = [
    {"prompt": 'Say "é";\nthen, stop:', "chosen": " é", "rejected": " no"},
    {"prompt": "1+1", "chosen": "2", "rejected": "[3]"},
]
ROW = json.dumps(ROWS[1])
SYSTEM = {"role": "system", "content": "s"}
USER = {"role": "user", "content": "q"}
YES = {"role": "assistant", "content": "y"}
NO = {"role": "assistant", "content": "n"}
ANSWERS = {"chosen": "y", "rejected": "n"}
FULL_CHATS = {"chosen": [USER, YES], "rejected": [USER, NO]}


def as_csv(table, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), table[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


def as_lines(table):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table)


def as_parquet(table):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), file := io.BytesIO())
    return file.getvalue()


def prepare(directory, name, content, block=64, tokenizer=None, ignored=(), chat=False, **limits):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    limits, tokenizer = dataset.LengthLimits(block, **limits), tokenizer or ByteTokenizer()
    source = text_pairs.TextPairFile(directory / name, tokenizer, limits, ignored, chat)
    return text_pairs.build_cache(
        source, directory / "cache", directory / "work", StartupCollectives()
    )


def read_back(directory, table, tokenizer=None, **options):
    """Returns the prompt and the completions of each pair, as the model gets them."""
    summary = prepare(directory, "table.jsonl", as_lines(table), 256, tokenizer, **options)
    decode = tokenizer.decode if tokenizer else decoded
    return [
        [decode(segment[:, 0].tolist()) for segment in p.segments]
        for p in dataset.PairDataset(summary, None)
    ]


def decoded(tokens):
    return "".join({256: "<", 257: ">"}.get(token, chr(token)) for token in tokens)
