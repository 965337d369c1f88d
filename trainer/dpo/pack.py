"""Writes token pairs as NAME.bin, NAME.jsonl and NAME.json.

In each row of SOURCE, `prompt` is a text. `chosen` and `rejected` are lists with one entry for each
position: either a token, or a list with one token for each stream.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.data import readers
from elasticd.trainer.dpo.data.dataset import TokenArray
from elasticd.trainer.dpo.errors import InputError, RunError


def pack_pairs(source: Path, name: str, vocabulary: int, row_length: int | None) -> int:
    """Writes the three files, and returns the number of pairs."""
    paths = [Path(f"{name}{suffix}") for suffix in (".bin", ".jsonl", ".json")]
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists: remove it, or choose another name")
    tokens_path, metas_path, info_path = paths
    rows, longest, streams = _measure_completions(source, vocabulary, row_length)
    row_length = row_length or longest
    dtype = "uint16" if vocabulary <= 1 << 16 else "uint32"
    with files.atomic_write(tokens_path) as stored, files.atomic_write(metas_path) as metas:
        for _, text, tokens in _read_completions(source, vocabulary):
            padded = np.pad(tokens, ((0, row_length - len(tokens)), (0, 0)))
            stored.write(padded.astype(dtype).tobytes())
            metas.write(json.dumps({"text": text, "length": len(tokens)}).encode() + b"\n")
    info = {"dtype": dtype, "vocabulary": vocabulary, "row_length": row_length, "streams": streams}
    with files.atomic_write(info_path) as file:
        # The list of pairs is streamed, so that memory does not grow with the data.
        file.write(json.dumps(info).removesuffix("}").encode() + b', "pairs": [[0, 1]')
        file.writelines(b", [%d, %d]" % (row, row + 1) for row in range(2, rows, 2))
        file.write(b"]}\n")
    return rows // 2


def _measure_completions(
    source: Path, vocabulary: int, row_length: int | None
) -> tuple[int, int, int]:
    """Checks the completions. Returns their number, the longest length, and their streams."""
    count = longest = streams = 0
    for line, _, tokens in _read_completions(source, vocabulary):
        count += 1
        longest = max(longest, len(tokens))
        streams = streams or tokens.shape[1]
        if tokens.shape[1] != streams:
            problem = f"a completion has {tokens.shape[1]} streams, but earlier ones have {streams}"
            raise readers.BadRowError(source, line, problem)
        if row_length and longest > row_length:
            problem = f"a completion has {longest} positions: raise --t_data_memmap"
            raise readers.BadRowError(source, line, problem)
    if not count:
        raise InputError(f"{source} has no rows")
    return count, longest, streams


def _read_completions(source: Path, vocabulary: int) -> Iterator[tuple[int, str, TokenArray]]:
    """Yields the line, the prompt and the tokens of each chosen and each rejected completion."""
    for line, row in readers.read_rows(source, ("prompt", "chosen", "rejected")):
        if not isinstance(row.get("prompt"), str):
            raise readers.BadRowError(source, line, "prompt must be a string")
        for column in ("chosen", "rejected"):
            with readers.explain_row_errors(source, line):
                tokens = _to_tokens(column, row.get(column), vocabulary)
            yield line, row["prompt"], tokens


def _to_tokens(column: str, value: Any, vocabulary: int) -> TokenArray:
    problem = f"{column} must be a list of integers, or of equally long lists of integers"
    try:
        tokens = np.array(value)
    except ValueError:
        raise ValueError(problem) from None
    if not (tokens.size and tokens.ndim in (1, 2) and tokens.dtype.kind == "i"):
        raise ValueError(problem)
    if not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise ValueError(f"{column} has a token outside --vocabulary {vocabulary}")
    return tokens.reshape(len(tokens), -1)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE", help="JSON Lines, JSON or Parquet")
    parser.add_argument("name", metavar="NAME", help="path of the three files, without a suffix")
    parser.add_argument(
        "--vocabulary", type=int, required=True, help="size of each stream's vocabulary"
    )
    parser.add_argument(
        "--t_data_memmap", type=int, help="positions in a row (default: the longest completion's)"
    )
    args = parser.parse_args()
    try:
        count = pack_pairs(args.source, args.name, args.vocabulary, args.t_data_memmap)
    except (InputError, RunError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"wrote {count} pairs")


if __name__ == "__main__":
    main()
