"""The cache of tokenized preference pairs, which training reads one pair at a time.

CACHE_DIR/pairs-DIGEST/tokens    all tokens, as int32
                       index     a `PairIndexEntry` for each pair
                       summary   a `DatasetSummary`, written last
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

# Increase this whenever the same file would give different tokens than before.
CACHE_FORMAT = 2
_MAX_LISTED_SAMPLES = 16
_INDEX_ENTRY = struct.Struct("<7q")
_TOKEN_DTYPE = np.dtype("<i4")

TokenArray = NDArray[Any]  # shape: positions, streams


@dataclass(frozen=True)
class PreferencePair:
    prompt: TokenArray
    chosen: TokenArray
    rejected: TokenArray

    @property
    def segments(self) -> tuple[TokenArray, TokenArray, TokenArray]:
        return self.prompt, self.chosen, self.rejected

    @property
    def token_count(self) -> int:
        return sum(map(len, self.segments))


@dataclass(frozen=True)
class LengthLimits:
    """The most tokens of a prompt with one completion (`block`), and of each alone."""

    block: int
    prompt: int | None = None
    completion: int | None = None


@dataclass(frozen=True)
class PendingPair:
    """A tokenized pair that has not yet been cut to the limits and cached."""

    line: int
    pair: PreferencePair
    header_length: int = 1  # tokens at the start of the prompt that survive a cut
    template_usage: TemplateUsage = TemplateUsage.NORMAL
    # For token pairs, the completions' rows in the .bin file. They are not copied to the cache.
    stored_rows: tuple[int, int] | None = None


class PairIndexEntry(NamedTuple):
    """Where a pair is in `tokens`. For token pairs, a completion's offset is a row of the .bin."""

    line: int
    prompt_offset: int
    prompt_length: int
    chosen_offset: int
    chosen_length: int
    rejected_offset: int
    rejected_length: int


@dataclass(frozen=True)
class DatasetSummary:
    """What a cache holds, and what was cut or dropped. The field names are a stored format."""

    directory: str
    source: str  # the file that the index's line numbers refer to
    pairs: int
    tokens: int
    digest: str  # of the tokens, so it is the same for every file format
    shortened: int
    dropped: dict[str, tuple[int, int]]  # for each reason, the count and the first line
    without_template: int = 0
    other_generation_prompt: int = 0
    short_prompts: int = 0  # rows without a prompt whose answers share at most two words
    ignored_columns: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        notes = [f"{self.source}: {self.pairs} pairs"]
        if self.shortened:
            notes.append(f"{self.shortened} cut to the limits")
        for reason, (count, line) in self.dropped.items():
            first = readers.row_label(Path(self.source), line)
            notes.append(f"dropped {count} {reason} (the first at {first})")
        if self.short_prompts:
            notes.append(f"{self.short_prompts} with no prompt and at most two words in common")
        if self.without_template:
            notes.append(f"{self.without_template} as plain text (see --strings_as_chat)")
        if self.other_generation_prompt:
            notes.append(
                f"{self.other_generation_prompt} whose answer the chat template opens differently "
                "from its generation prompt"
            )
        if self.ignored_columns:
            notes.append(f"ignored columns: {row_layouts.format_columns(self.ignored_columns)}")
        return "; ".join(notes)

    def validate(self, max_cut_fraction: float) -> None:
        """Raises InputError if most prompts seem to be missing, or too many pairs were cut."""
        dropped = sum(count for count, _ in self.dropped.values())
        total = self.pairs + dropped
        affected = self.shortened + dropped
        if self.short_prompts > total / 2 and self.ignored_columns:
            ignored = row_layouts.format_columns(self.ignored_columns)
            raise InputError(
                f"{self.source}: {self.short_prompts} of {total} rows have no prompt, and their "
                f"answers share at most two words (ignored columns: {ignored}): "
                f"{row_layouts.PROMPT_COLUMN_HINT}, or list the other columns in --ignore_columns"
            )
        if affected / total > max_cut_fraction:
            raise InputError(
                f"{affected} of {total} pairs would be cut or dropped ({self}): raise "
                "--block_size, --max_prompt_length or --max_completion_length, correct the data, "
                f"or accept it with a --max_cut_fraction above {max_cut_fraction:g}"
            )


class PairDataset:
    """Reads cached pairs by sample id. For token pairs, `read_stored_row` gives the completions."""

    def __init__(
        self,
        summary: DatasetSummary,
        local_cache_dir: Path | None,
        read_stored_row: Callable[[int], TokenArray] | None = None,
    ) -> None:
        self.summary = summary
        self._read_stored_row = read_stored_row
        tokens_path = files.copy_to_local_cache(Path(summary.directory, "tokens"), local_cache_dir)
        index_path = files.copy_to_local_cache(Path(summary.directory, "index"), local_cache_dir)
        self._tokens_file = tokens_path.open("rb", buffering=0)
        self._index_file = index_path.open("rb", buffering=0)

    def __len__(self) -> int:
        return self.summary.pairs

    def __getitem__(self, sample: int) -> PreferencePair:
        entry = self.index_entry(sample)
        return PreferencePair(
            prompt=self._read_tokens(entry.prompt_offset, entry.prompt_length),
            chosen=self._read_completion(entry.chosen_offset, entry.chosen_length),
            rejected=self._read_completion(entry.rejected_offset, entry.rejected_length),
        )

    def index_entry(self, sample: int) -> PairIndexEntry:
        if not 0 <= sample < len(self):
            raise IndexError(sample)
        data = os.pread(self._index_file.fileno(), _INDEX_ENTRY.size, sample * _INDEX_ENTRY.size)
        return PairIndexEntry(*_INDEX_ENTRY.unpack(data))

    def count_tokens(self, samples: Iterable[int]) -> int:
        """Counts each prompt once, although it has two completions."""
        return sum(
            entry.prompt_length + entry.chosen_length + entry.rejected_length
            for entry in map(self.index_entry, samples)
        )

    def describe_samples(self, samples: Sequence[int]) -> str:
        """Returns the ids with their files and lines, for a message."""
        source = Path(self.summary.source)
        listed = [
            f"{sample} ({readers.row_location(source, self.index_entry(sample).line)})"
            for sample in samples[:_MAX_LISTED_SAMPLES]
        ]
        noun = "samples" if len(samples) > 1 else "sample"
        more = f" and {len(samples) - len(listed)} more" if len(samples) > len(listed) else ""
        return f"{noun} {', '.join(listed)}{more}"

    def _read_completion(self, offset: int, length: int) -> TokenArray:
        if self._read_stored_row:
            return self._read_stored_row(offset)[:length]
        return self._read_tokens(offset, length)

    def _read_tokens(self, offset: int, length: int) -> TokenArray:
        size = _TOKEN_DTYPE.itemsize
        data = os.pread(self._tokens_file.fileno(), length * size, offset * size)
        return np.frombuffer(data, _TOKEN_DTYPE).reshape(-1, 1)


def to_token_array(tokens: Sequence[int]) -> TokenArray:
    return np.array(tokens, _TOKEN_DTYPE).reshape(-1, 1)


def dataset_cache_dir(
    cache_dir: Path, key: object, limits: LengthLimits, cache_format: int = CACHE_FORMAT
) -> Path:
    """`key` must cover everything that the pairs depend on, apart from the limits."""
    return cache_dir / f"pairs-{files.hash_values(cache_format, key, asdict(limits))}"


def find_cached(directory: Path, source: Path) -> DatasetSummary | None:
    """Returns the summary of the pairs in `directory`, or None if the cache is incomplete."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        stored = json.loads((directory / "summary").read_bytes())
        # The stored paths may be out of date. Earlier releases named the directory "folder".
        stored.pop("folder", None)
        summary = DatasetSummary(**stored | {"directory": str(directory), "source": str(source)})
        sizes = [(directory / name).stat().st_size for name in ("tokens", "index")]
        if sizes == [summary.tokens * _TOKEN_DTYPE.itemsize, summary.pairs * _INDEX_ENTRY.size]:
            return summary
    return None


def write_cache(
    directory: Path,
    source: Path,
    entries: Iterable[PendingPair],
    limits: LengthLimits,
    **summary_fields: Any,
) -> DatasetSummary:
    """Cuts the pairs to the limits and caches them. Raises InputError if none is left."""
    summary_fields |= _write_tokens_and_index(directory, entries, limits)
    summary = DatasetSummary(directory=str(directory), source=str(source), **summary_fields)
    if not summary.pairs:
        fix = "raise --block_size, or check the data" if summary.dropped else "it has no rows"
        raise InputError(f"nothing to train on in {summary}: {fix}")
    with files.atomic_write(directory / "summary") as file:
        file.write(json.dumps(asdict(summary)).encode())
    return summary


def truncate_prompt(prompt: TokenArray, header_length: int, limit: int | None) -> TokenArray:
    """Keeps the header and the end of the prompt. The header gets at most half of the limit."""
    if limit is None or len(prompt) <= limit:
        return prompt
    kept = min(header_length, limit // 2)
    return np.concatenate([prompt[:kept], prompt[kept - limit :]])


def truncate_pair(entry: PendingPair, limits: LengthLimits) -> PreferencePair | str:
    """Returns the pair cut to the limits, or the reason for dropping it."""
    pair = entry.pair
    prompt = truncate_prompt(pair.prompt, entry.header_length, limits.prompt)
    max_length = min(limits.block - len(prompt), limits.completion or limits.block)
    if max_length < 1:
        return "whose prompt alone fills --block_size"
    if not (len(pair.chosen) and len(pair.rejected)):
        return "with an empty completion"
    if np.array_equal(pair.chosen[:max_length], pair.rejected[:max_length]):
        is_equal = np.array_equal(pair.chosen, pair.rejected)
        return "with equal completions" if is_equal else "that differ only beyond the limits"
    return PreferencePair(prompt, pair.chosen[:max_length], pair.rejected[:max_length])


def _write_tokens_and_index(
    directory: Path, entries: Iterable[PendingPair], limits: LengthLimits
) -> dict[str, Any]:
    """Returns the fields of the summary that describe what was written."""
    checksum = xxhash.xxh3_64()
    token_count = shortened = 0
    usages = Counter[TemplateUsage]()
    dropped: dict[str, tuple[int, int]] = {}
    with (
        files.atomic_write(directory / "tokens") as tokens,
        files.atomic_write(directory / "index") as index,
    ):
        for entry in entries:
            pair = truncate_pair(entry, limits)
            if isinstance(pair, str):
                count, first_line = dropped.get(pair, (0, entry.line))
                dropped[pair] = (count + 1, first_line)
                continue
            spans: list[int] = []
            stored_rows = (None, *entry.stored_rows) if entry.stored_rows else (None, None, None)
            for segment, stored_row in zip(pair.segments, stored_rows, strict=True):
                data = segment.astype(_TOKEN_DTYPE).tobytes()
                checksum.update(len(data).to_bytes(8, "little") + data)
                if stored_row is None:
                    spans += [token_count, len(segment)]
                    token_count += tokens.write(data) // _TOKEN_DTYPE.itemsize
                else:
                    spans += [stored_row, len(segment)]
            index.write(_INDEX_ENTRY.pack(entry.line, *spans))
            shortened += pair.token_count < entry.pair.token_count
            usages[entry.template_usage] += 1
    return {
        "pairs": usages.total(),
        "tokens": token_count,
        "digest": checksum.hexdigest(),
        "shortened": shortened,
        "dropped": dropped,
        "without_template": usages[TemplateUsage.WITHOUT_TEMPLATE],
        "other_generation_prompt": usages[TemplateUsage.OTHER_GENERATION_PROMPT],
    }
