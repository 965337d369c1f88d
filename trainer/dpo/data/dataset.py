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

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.data import readers, row_layouts
from elasticd.trainer.dpo.data.tokenization import TemplateUsage
from elasticd.trainer.dpo.errors import InputError

CACHE_FORMAT = 2  # raise it whenever a file would give other tokens than before
_MAX_LISTED_SAMPLES = 16
_INDEX_ENTRY = struct.Struct("<7q")
_TOKEN_DTYPE = np.dtype("<i4")

TokenArray = NDArray[Any]  # a row for each position, and a column for each stream


@dataclass(frozen=True)
class PreferencePair:
    prompt: TokenArray
    chosen: TokenArray
    rejected: TokenArray

    @property
    def segments(self) -> tuple[TokenArray, TokenArray, TokenArray]:
        return self.prompt, self.chosen, self.rejected


@dataclass(frozen=True)
class LengthLimits:
    block: int
    prompt: int | None = None
    completion: int | None = None


@dataclass(frozen=True)
class PendingPair:
    """A pair on its way into the cache."""

    line: int
    pair: PreferencePair
    header_length: int = 1  # tokens at the prompt's start that a cut keeps
    template_usage: TemplateUsage = TemplateUsage.NORMAL
    stored_rows: tuple[int, int] | None = None  # its completions stay where they are


class PairIndexEntry(NamedTuple):
    line: int
    prompt_offset: int
    prompt_length: int
    chosen_offset: int
    chosen_length: int
    rejected_offset: int
    rejected_length: int


@dataclass(frozen=True)
class DatasetSummary:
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
            first = readers.row_location(Path(self.source), line).rpartition(", ")[2]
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
            parts.append(f"ignored columns: {row_layouts.format_columns(self.ignored_columns)}")
        return "; ".join(parts)

    def validate(self, max_cut_fraction: float) -> None:
        """Refuses pairs that, taken together, are unlikely to be what the user meant."""
        dropped = sum(count for count, _ in self.dropped.values())
        total, affected = self.pairs + dropped, self.shortened + dropped
        if self.short_prompts > total / 2 and self.ignored_columns:
            ignored = row_layouts.format_columns(self.ignored_columns)
            raise InputError(
                f"{self.source}: {self.short_prompts} of {total} rows have no prompt, and their "
                f"answers share a word or two at most (ignored columns: {ignored}): "
                f"{row_layouts.PROMPT_COLUMN_HINT}, or list the other columns in --ignore_columns"
            )
        if affected / total > max_cut_fraction:
            raise InputError(
                f"{affected} of {total} pairs would be cut or dropped ({self}): raise "
                "--block_size, --max_prompt_length or --max_completion_length, correct the data, "
                f"or accept it with a --max_cut_fraction above {max_cut_fraction:g}"
            )


class PairDataset:
    def __init__(
        self,
        summary: DatasetSummary,
        stage: Path | None,
        stored: Callable[[int], TokenArray] | None = None,
    ) -> None:
        self.summary = summary
        self._read_stored_row = stored
        self._tokens_file, self._index_file = (
            files.copy_to_local_cache(Path(summary.folder, name), stage).open("rb", buffering=0)
            for name in ("tokens", "index")
        )

    def __len__(self) -> int:
        return self.summary.pairs

    def __getitem__(self, number: int) -> PreferencePair:
        record = self.index_entry(number)
        prompt, *spans = zip(record[1::2], record[2::2], strict=True)
        if stored := self._read_stored_row:
            return PreferencePair(
                self._read_tokens(*prompt), *(stored(row)[:length] for row, length in spans)
            )
        return PreferencePair(*(self._read_tokens(*span) for span in (prompt, *spans)))

    def index_entry(self, number: int) -> PairIndexEntry:
        if not 0 <= number < len(self):
            raise IndexError(number)
        data = os.pread(self._index_file.fileno(), _INDEX_ENTRY.size, number * _INDEX_ENTRY.size)
        return PairIndexEntry(*_INDEX_ENTRY.unpack(data))

    def count_tokens(self, numbers: Iterable[int]) -> int:
        """A prompt counts once."""
        return sum(sum(self.index_entry(number)[2::2]) for number in numbers)

    def describe_samples(self, numbers: Sequence[int]) -> str:
        source = Path(self.summary.source)
        named = [
            f"{n} ({readers.row_location(source, self.index_entry(n).line)})"
            for n in numbers[:_MAX_LISTED_SAMPLES]
        ]
        more = f" and {len(numbers) - len(named)} more" if len(numbers) > len(named) else ""
        return f"sample{'s' * (len(numbers) > 1)} {', '.join(named)}{more}"

    def _read_tokens(self, at: int, length: int) -> TokenArray:
        data = os.pread(
            self._tokens_file.fileno(), length * _TOKEN_DTYPE.itemsize, at * _TOKEN_DTYPE.itemsize
        )
        return np.frombuffer(data, _TOKEN_DTYPE).reshape(-1, 1)


def to_token_array(tokens: Sequence[int]) -> TokenArray:
    return np.array(tokens, _TOKEN_DTYPE).reshape(-1, 1)


def dataset_cache_dir(
    cache: Path, origin: object, limits: LengthLimits, format: int = CACHE_FORMAT
) -> Path:
    """`origin` has all that the pairs depend on, apart from the limits."""
    return cache / f"pairs-{files.hash_values(format, origin, asdict(limits))}"


def find_cached(folder: Path, source: Path) -> DatasetSummary | None:
    """Returns the summary of the pairs in `folder`, if they are complete."""
    names: dict[str, Any] = {"folder": str(folder), "source": str(source)}
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary = DatasetSummary(**json.loads((folder / "summary").read_bytes()) | names)
        sizes = [(folder / name).stat().st_size for name in ("tokens", "index")]
        if sizes == [summary.tokens * _TOKEN_DTYPE.itemsize, summary.pairs * _INDEX_ENTRY.size]:
            return summary
    return None


def write_cache(
    folder: Path,
    source: Path,
    entries: Iterable[PendingPair],
    limits: LengthLimits,
    **findings: Any,
) -> DatasetSummary:
    """`findings` are further fields of the summary."""
    summary = DatasetSummary(
        str(folder), str(source), **_write_cache_files(folder, entries, limits), **findings
    )
    if not summary.pairs:
        fix = "raise --block_size, or check the data" if summary.dropped else "it has no rows"
        raise InputError(f"nothing to train on in {summary}: {fix}")
    with files.atomic_write(folder / "summary") as file:
        file.write(json.dumps(asdict(summary)).encode())
    return summary


def truncate_prompt(prompt: TokenArray, header_length: int, limit: int | None) -> TokenArray:
    """Keeps the header and the end. The header gets half of the limit at most."""
    if limit is None or len(prompt) <= limit:
        return prompt
    kept = min(header_length, limit // 2)
    return np.concatenate([prompt[:kept], prompt[kept - limit :]])


def truncate_pair(entry: PendingPair, limits: LengthLimits) -> PreferencePair | str:
    """Returns the pair within the limits, or why it is dropped."""
    pair = entry.pair
    prompt = truncate_prompt(pair.prompt, entry.header_length, limits.prompt)
    room = min(limits.block - len(prompt), limits.completion or limits.block)
    if room < 1:
        return "whose prompt alone fills --block_size"
    if not (len(pair.chosen) and len(pair.rejected)):
        return "with an empty completion"
    if np.array_equal(pair.chosen[:room], pair.rejected[:room]):
        is_equal = np.array_equal(pair.chosen, pair.rejected)
        return "with equal completions" if is_equal else "that differ only beyond the limits"
    return PreferencePair(prompt, pair.chosen[:room], pair.rejected[:room])


def _write_cache_files(
    folder: Path, entries: Iterable[PendingPair], limits: LengthLimits
) -> dict[str, Any]:
    checksum, counts = xxhash.xxh3_64(), Counter[str]()
    formats = Counter[TemplateUsage]()
    dropped: dict[str, tuple[int, int]] = {}
    with (
        files.atomic_write(folder / "tokens") as tokens,
        files.atomic_write(folder / "index") as index,
    ):
        for entry in entries:
            pair = truncate_pair(entry, limits)
            if isinstance(pair, str):
                count, first = dropped.get(pair, (0, entry.line))
                dropped[pair] = (count + 1, first)
                continue
            spans: list[int] = []
            parts = pair.segments
            for part, row in zip(parts, (None, *(entry.stored_rows or (None, None))), strict=True):
                data = part.astype(_TOKEN_DTYPE).tobytes()
                checksum.update(len(data).to_bytes(8, "little") + data)
                spans += [counts["tokens"] if row is None else row, len(part)]
                if row is None:
                    counts["tokens"] += tokens.write(data) // _TOKEN_DTYPE.itemsize
            index.write(_INDEX_ENTRY.pack(entry.line, *spans))
            counts["pairs"] += 1
            counts["shortened"] += sum(map(len, parts)) < sum(map(len, entry.pair.segments))
            formats[entry.template_usage] += 1
    totals = {name: counts[name] for name in ("pairs", "tokens", "shortened")}
    totals["without_template"] = formats[TemplateUsage.WITHOUT_TEMPLATE]
    totals["other_generation_prompt"] = formats[TemplateUsage.OTHER_GENERATION_PROMPT]
    return {**totals, "digest": checksum.hexdigest(), "dropped": dropped}
