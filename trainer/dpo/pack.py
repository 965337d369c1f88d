"""Writes token pairs as NAME.bin, NAME.jsonl and NAME.json.

Each row of SOURCE has a text as its `prompt`. Its `chosen` and `rejected` are lists with a token
for each position, or with a list of them, one for each stream.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.data import readers
from elasticd.trainer.dpo.data.dataset import TokenArray
from elasticd.trainer.dpo.errors import InputError, RunError


def pack_pairs(source: Path, name: str, vocabulary: int, row_length: int | None) -> int:
    """Returns the number of pairs."""
    targets = [Path(f"{name}{suffix}") for suffix in (".bin", ".jsonl", ".json")]
    if taken := [path for path in targets if path.exists()]:
        raise InputError(f"{taken[0]} exists: remove it, or choose another name")
    count = longest = streams = 0
    for line, _, tokens in _read_completions(source, vocabulary):
        count, longest, streams = count + 1, max(longest, len(tokens)), streams or tokens.shape[1]
        if tokens.shape[1] != streams:
            raise readers.BadRowError(
                source, line, f"{tokens.shape[1]} streams, after rows of {streams}"
            )
        if longest > (row_length or longest):
            raise readers.BadRowError(source, line, f"{longest} positions: raise --t_data_memmap")
    if not count:
        raise InputError(f"{source} has no rows")
    dtype, row_length = "uint16" if vocabulary <= 1 << 16 else "uint32", row_length or longest
    with files.atomic_write(targets[0]) as stored, files.atomic_write(targets[1]) as metas:
        for _, text, tokens in _read_completions(source, vocabulary):
            padded = np.pad(tokens, ((0, row_length - len(tokens)), (0, 0)))
            stored.write(padded.astype(dtype).tobytes())
            metas.write(json.dumps({"text": text, "length": len(tokens)}).encode() + b"\n")
    info = {"dtype": dtype, "vocabulary": vocabulary, "row_length": row_length, "streams": streams}
    with files.atomic_write(targets[2]) as file:
        file.write(json.dumps(info)[:-1].encode() + b', "pairs": [[0, 1]')
        file.writelines(b", [%d, %d]" % (row, row + 1) for row in range(2, count, 2))
        file.write(b"]}\n")
    return count // 2


def _read_completions(source: Path, vocabulary: int) -> Iterator[tuple[int, str, TokenArray]]:
    for line, row in readers.read_rows(source, ("prompt", "chosen", "rejected")):
        if not isinstance(row.get("prompt"), str):
            raise readers.BadRowError(source, line, "prompt must be a string")
        for name in ("chosen", "rejected"):
            try:
                tokens = np.array(row.get(name))
            except ValueError:
                tokens = np.array(None)
            if not (tokens.size and tokens.ndim in (1, 2) and tokens.dtype.kind == "i"):
                problem = "must be a list of whole numbers, or of equally long lists of them"
                raise readers.BadRowError(source, line, f"{name} {problem}")
            if not 0 <= tokens.min() <= tokens.max() < vocabulary:
                raise readers.BadRowError(source, line, f"{name} has a token outside --vocabulary")
            yield line, row["prompt"], tokens.reshape(len(tokens), -1)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE", help="JSON Lines, JSON or Parquet")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--vocabulary", type=int, required=True, help="tokens in each stream")
    parser.add_argument("--t_data_memmap", type=int, help="a row's length (default: the longest)")
    args = parser.parse_args()
    try:
        print(
            f"wrote {pack_pairs(args.source, args.name, args.vocabulary, args.t_data_memmap)} pairs"
        )
    except (InputError, RunError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
