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
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from elasticd.trainer.dpo import files, layouts, rows
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.texts import Format

FORMAT = 2  # raise it whenever a file would give other tokens than before
_MAX_NAMED = 16
_RECORD = struct.Struct("<7q")
_TOKEN = np.dtype("<i4")

Tokens = NDArray[Any]  # a row for each position, and a column for each stream


@dataclass(frozen=True)
class Pair:
    prompt: Tokens
    chosen: Tokens
    rejected: Tokens

    @property
    def parts(self) -> tuple[Tokens, Tokens, Tokens]:
        return self.prompt, self.chosen, self.rejected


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
    header_length: int = 1  # tokens at the prompt's start that a cut keeps
    format: Format = Format.USUAL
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
    without_template: int = 0
    other_generation_prompt: int = 0
    short_prompts: int = 0  # rows without a prompt, whose answers share a word or two at most
    ignored_columns: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [f"{self.source}: {self.pairs} pairs"]
        parts += [f"{self.shortened} cut to the limits"] * bool(self.shortened)
        for reason, (count, line) in self.dropped.items():
            first = rows.place(Path(self.source), line).rpartition(", ")[2]
            parts.append(f"dropped {count} {reason} (the first at {first})")
        if self.short_prompts:
            parts.append(f"{self.short_prompts} with no prompt but a common word or two at most")
        if self.without_template:
            parts.append(f"{self.without_template} as plain text (see --strings_as_chat)")
        if self.other_generation_prompt:
            parts.append(
                f"{self.other_generation_prompt} whose answer the chat template opens differently "
                "from its generation prompt"
            )
        if self.ignored_columns:
            parts.append(f"ignored columns: {layouts.list_columns(self.ignored_columns)}")
        return "; ".join(parts)

    def check(self, max_cut_fraction: float) -> None:
        """Refuses pairs that, taken together, are unlikely to be what the user meant."""
        dropped = sum(count for count, _ in self.dropped.values())
        total, affected = self.pairs + dropped, self.shortened + dropped
        if self.short_prompts > total / 2 and self.ignored_columns:
            ignored = layouts.list_columns(self.ignored_columns)
            raise InputError(
                f"{self.source}: {self.short_prompts} of {total} rows have no prompt, and their "
                f"answers share a word or two at most (ignored columns: {ignored}): "
                f"{layouts.NAME_THE_PROMPT}, or list the other columns in --ignore_columns"
            )
        if affected / total > max_cut_fraction:
            raise InputError(
                f"{affected} of {total} pairs would be cut or dropped ({self}): raise "
                "--block_size, --max_prompt_length or --max_completion_length, correct the data, "
                f"or accept it with a --max_cut_fraction above {max_cut_fraction:g}"
            )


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


def as_tokens(tokens: Sequence[int]) -> Tokens:
    return np.array(tokens, _TOKEN).reshape(-1, 1)


def cache_folder(cache: Path, origin: object, limits: Limits, format: int = FORMAT) -> Path:
    """`origin` has all that the pairs depend on, apart from the limits."""
    return cache / f"pairs-{files.digest_of(format, origin, asdict(limits))}"


def find(folder: Path, source: Path) -> Summary | None:
    """Returns the summary of the pairs in `folder`, if they are complete."""
    names: dict[str, Any] = {"folder": str(folder), "source": str(source)}
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary = Summary(**json.loads((folder / "summary").read_bytes()) | names)
        sizes = [(folder / name).stat().st_size for name in ("tokens", "index")]
        if sizes == [summary.tokens * _TOKEN.itemsize, summary.pairs * _RECORD.size]:
            return summary
    return None


def write(
    folder: Path, source: Path, entries: Iterable[Entry], limits: Limits, **findings: Any
) -> Summary:
    """`findings` are further fields of the summary."""
    summary = Summary(str(folder), str(source), **_write(folder, entries, limits), **findings)
    if not summary.pairs:
        fix = "raise --block_size, or check the data" if summary.dropped else "it has no rows"
        raise InputError(f"nothing to train on in {summary}: {fix}")
    with files.replacing(folder / "summary") as file:
        file.write(json.dumps(asdict(summary)).encode())
    return summary


def cut_prompt(prompt: Tokens, header_length: int, limit: int | None) -> Tokens:
    """Keeps the header and the end. The header gets half of the limit at most."""
    if limit is None or len(prompt) <= limit:
        return prompt
    kept = min(header_length, limit // 2)
    return np.concatenate([prompt[:kept], prompt[kept - limit :]])


def fit(entry: Entry, limits: Limits) -> Pair | str:
    """Returns the pair within the limits, or why it is dropped."""
    pair = entry.pair
    prompt = cut_prompt(pair.prompt, entry.header_length, limits.prompt)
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
    formats = Counter[Format]()
    dropped: dict[str, tuple[int, int]] = {}
    with files.replacing(folder / "tokens") as tokens, files.replacing(folder / "index") as index:
        for entry in entries:
            pair = fit(entry, limits)
            if isinstance(pair, str):
                count, first = dropped.get(pair, (0, entry.line))
                dropped[pair] = (count + 1, first)
                continue
            spans: list[int] = []
            parts = pair.parts
            for part, row in zip(parts, (None, *(entry.stored_rows or (None, None))), strict=True):
                data = part.astype(_TOKEN).tobytes()
                checksum.update(len(data).to_bytes(8, "little") + data)
                spans += [counts["tokens"] if row is None else row, len(part)]
                if row is None:
                    counts["tokens"] += tokens.write(data) // _TOKEN.itemsize
            index.write(_RECORD.pack(entry.line, *spans))
            counts["pairs"] += 1
            counts["shortened"] += sum(map(len, parts)) < sum(map(len, entry.pair.parts))
            formats[entry.format] += 1
    totals = {name: counts[name] for name in ("pairs", "tokens", "shortened")}
    totals["without_template"] = formats[Format.WITHOUT_TEMPLATE]
    totals["other_generation_prompt"] = formats[Format.OTHER_GENERATION_PROMPT]
    return {**totals, "digest": checksum.hexdigest(), "dropped": dropped}
