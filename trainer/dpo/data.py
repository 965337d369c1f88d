"""Preference pairs, tokenised once into a cache and then read from disk one at a time.

cache/pairs-DIGEST/tokens   all that was tokenised, as int32
                   index    for each pair, a `Record`
                   summary  written last
"""

import contextlib
import json
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from elasticd.trainer.dpo import files, rows, texts
from elasticd.trainer.dpo.errors import InputError

FORMAT = 1
_MAX_NAMED = 16
_RECORD = struct.Struct("<7q")
_TOKEN = np.dtype("<i4")

Tokens = NDArray[Any]  # a row for each position, and a column for each stream


@dataclass(frozen=True)
class Pair:
    prompt: Tokens
    chosen: Tokens
    rejected: Tokens


@dataclass(frozen=True)
class Limits:
    block: int
    prompt: int | None = None
    completion: int | None = None


@dataclass(frozen=True)
class Entry:
    """A pair on its way into the cache."""

    line: int
    pair: Pair
    stored_rows: tuple[int, int] | None = None  # its completions stay where they are


class Record(NamedTuple):
    line: int
    prompt_at: int
    prompt_length: int
    chosen_at: int
    chosen_length: int
    rejected_at: int
    rejected_length: int


@dataclass(frozen=True)
class Summary:
    folder: str
    source: str  # the file whose lines the records name
    pairs: int
    tokens: int
    digest: str  # of the tokens, so that it does not depend on the file's form
    shortened: int
    dropped: dict[str, tuple[int, int]]  # by reason: how many, and the line of the first

    def __str__(self) -> str:
        parts = [f"{self.source}: {self.pairs} pairs"]
        parts += [f"{self.shortened} cut to the limits"] * bool(self.shortened)
        for reason, (count, line) in self.dropped.items():
            first = rows.place(Path(self.source), line).rpartition(", ")[2]
            parts.append(f"dropped {count} {reason} (the first at {first})")
        return "; ".join(parts)


class Pairs:
    def __init__(
        self, summary: Summary, stage: Path | None, stored: Callable[[int], Tokens] | None = None
    ) -> None:
        self.summary = summary
        self._stored = stored
        self._tokens, self._index = (
            files.staged(Path(summary.folder, name), stage).open("rb", buffering=0)
            for name in ("tokens", "index")
        )

    def __len__(self) -> int:
        return self.summary.pairs

    def __getitem__(self, number: int) -> Pair:
        record = self.record(number)
        prompt, *spans = zip(record[1::2], record[2::2], strict=True)
        if stored := self._stored:
            return Pair(self._read(*prompt), *(stored(row)[:length] for row, length in spans))
        return Pair(*(self._read(*span) for span in (prompt, *spans)))

    def record(self, number: int) -> Record:
        if not 0 <= number < len(self):
            raise IndexError(number)
        data = os.pread(self._index.fileno(), _RECORD.size, number * _RECORD.size)
        return Record(*_RECORD.unpack(data))

    def tokens_in(self, numbers: Iterable[int]) -> int:
        """A prompt counts once."""
        return sum(sum(self.record(number)[2::2]) for number in numbers)

    def name(self, numbers: Sequence[int]) -> str:
        source = Path(self.summary.source)
        named = [f"{n} ({rows.place(source, self.record(n).line)})" for n in numbers[:_MAX_NAMED]]
        more = f" and {len(numbers) - len(named)} more" if len(numbers) > len(named) else ""
        return f"sample{'s' * (len(numbers) > 1)} {', '.join(named)}{more}"

    def _read(self, at: int, length: int) -> Tokens:
        data = os.pread(self._tokens.fileno(), length * _TOKEN.itemsize, at * _TOKEN.itemsize)
        return np.frombuffer(data, _TOKEN).reshape(-1, 1)


def prepare_texts(path: Path, tokenizer: texts.Tokenizer, limits: Limits, cache: Path) -> Summary:
    def entries() -> Iterator[Entry]:
        for line, row in rows.read(path, texts.COLUMNS):
            try:
                tokens = texts.tokenise(row, tokenizer)
            except ValueError as error:
                raise rows.BadRow(path, line, error) from None
            yield Entry(line, Pair(*map(as_tokens, tokens)))

    origin = (files.content_digest(path, cache), path.suffixes, tokenizer.digest)
    return prepare(path, origin, entries(), limits, cache)


def as_tokens(tokens: Sequence[int]) -> Tokens:
    return np.array(tokens, _TOKEN).reshape(-1, 1)


def prepare(
    source: Path, origin: object, entries: Iterable[Entry], limits: Limits, cache: Path
) -> Summary:
    """`origin` has all that the entries depend on. They are not read if the cache has them."""
    folder = cache / f"pairs-{files.digest_of(FORMAT, origin, asdict(limits))}"
    names: dict[str, Any] = {"folder": str(folder), "source": str(source)}
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary = Summary(**json.loads((folder / "summary").read_bytes()) | names)
        sizes = [(folder / name).stat().st_size for name in ("tokens", "index")]
        if sizes == [summary.tokens * _TOKEN.itemsize, summary.pairs * _RECORD.size]:
            return summary
    summary = Summary(**_write(folder, entries, limits) | names)
    if not summary.pairs:
        mend = "raise --block_size, or check the data" if summary.dropped else "it has no rows"
        raise InputError(f"nothing to train on in {summary}: {mend}")
    with files.replacing(folder / "summary") as file:
        file.write(json.dumps(asdict(summary)).encode())
    return summary


def fit(pair: Pair, limits: Limits) -> Pair | str:
    """Returns the pair within the limits, or why it is dropped."""
    prompt = pair.prompt[-(limits.prompt or len(pair.prompt)) :]
    room = min(limits.block - len(prompt), limits.completion or limits.block)
    if room < 1:
        return "whose prompt alone fills --block_size"
    if not (len(pair.chosen) and len(pair.rejected)):
        return "with an empty completion"
    if np.array_equal(pair.chosen[:room], pair.rejected[:room]):
        is_equal = np.array_equal(pair.chosen, pair.rejected)
        return "with equal completions" if is_equal else "that differ only beyond the limits"
    return Pair(prompt, pair.chosen[:room], pair.rejected[:room])


def _write(folder: Path, entries: Iterable[Entry], limits: Limits) -> dict[str, Any]:
    checksum, counts = xxhash.xxh3_64(), Counter[str]()
    dropped: dict[str, tuple[int, int]] = {}
    with files.replacing(folder / "tokens") as tokens, files.replacing(folder / "index") as index:
        for entry in entries:
            pair = fit(entry.pair, limits)
            if isinstance(pair, str):
                count, first = dropped.get(pair, (0, entry.line))
                dropped[pair] = (count + 1, first)
                continue
            spans: list[int] = []
            parts = list(vars(pair).values())
            for part, row in zip(parts, (None, *(entry.stored_rows or (None, None))), strict=True):
                data = part.astype(_TOKEN).tobytes()
                checksum.update(len(data).to_bytes(8, "little") + data)
                spans += [counts["tokens"] if row is None else row, len(part)]
                if row is None:
                    counts["tokens"] += tokens.write(data) // _TOKEN.itemsize
            index.write(_RECORD.pack(entry.line, *spans))
            counts["pairs"] += 1
            counts["shortened"] += sum(map(len, parts)) < sum(map(len, vars(entry.pair).values()))
    totals = {name: counts[name] for name in ("pairs", "tokens", "shortened")}
    return {**totals, "digest": checksum.hexdigest(), "dropped": dropped}
