"""Prepares a file of text pairs. The first rank checks it, and all ranks tokenise it.

Each rank writes its shards of the tokens to a work folder, and the first rank joins them into the
cache. After a fault, the shards that are there already are not tokenised again.
"""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.collectives import StartupCollectives
from elasticd.trainer.dpo.data import dataset, readers, row_layouts, tokenization
from elasticd.trainer.dpo.data.row_layouts import ChatPair, TextPair
from elasticd.trainer.dpo.errors import InputError

_SHARD_ROWS = 1024
_BATCH_ROWS = 64
_MAX_IGNORED_COLUMNS = 100


@dataclass(frozen=True)
class TextPairFile:
    """A file, and all that decides its tokens."""

    path: Path
    tokenizer: tokenization.Tokenizer
    limits: dataset.LengthLimits
    ignored_columns: tuple[str, ...] = ()
    strings_are_chat: bool = False

    def read_rows(self) -> Iterator[tuple[int, row_layouts.DataRow]]:
        columns = [name for name in row_layouts.KNOWN_COLUMNS if name not in self.ignored_columns]
        for line, row in readers.read_rows(self.path, columns):
            yield line, {name: row[name] for name in row if name not in self.ignored_columns}

    def cache_key(self, cache: Path) -> tuple[object, ...]:
        return (files.content_digest(self.path, cache), self.path.suffixes, self.tokenizer.digest)


@dataclass(frozen=True)
class _FileStats:
    """What the whole file shows, before any of it is tokenised."""

    rows: int
    strings_are_chat: bool
    short_prompts: int
    ignored_columns: list[str]


def build_cache(
    source: TextPairFile, cache: Path, work: Path, ranks: StartupCollectives
) -> dataset.DatasetSummary:
    """Collective. `work` is a folder that no other job uses."""

    def look_up() -> tuple[str, dict[str, Any] | None]:
        origin = (source.cache_key(cache), source.ignored_columns, source.strings_are_chat)
        folder = dataset.dataset_cache_dir(cache, origin, source.limits)
        summary = dataset.find_cached(folder, source.path)
        return folder.name, asdict(summary) if summary else None

    name, cached = ranks.run_on_rank0(look_up)
    if cached:
        return dataset.DatasetSummary(**cached)
    scan = _FileStats(**ranks.run_on_rank0(lambda: asdict(_scan_file(source))))
    shards = [work / name / f"{number}.npz" for number in range(-(-scan.rows // _SHARD_ROWS))]
    # The file may be on one node's own disk. Only ranks that see the very same file take part.
    stamps = ranks.run_on_all(lambda: source.path.is_file() and files.file_fingerprint(source.path))
    readers = [rank for rank, stamp in enumerate(stamps) if stamp == stamps[0]]
    own = shards[readers.index(ranks.rank) :: len(readers)] if ranks.rank in readers else []
    ranks.run_on_all(lambda: _write_shards(source, scan, shards, set(own)))

    def join() -> dict[str, Any]:
        if files.file_fingerprint(source.path) != stamps[0] or look_up()[0] != name:
            shutil.rmtree(work, ignore_errors=True)
            raise InputError(f"{source.path} changed while it was read: run the command again")
        entries = itertools.chain.from_iterable(map(_read_shard, shards))
        findings = {"short_prompts": scan.short_prompts, "ignored_columns": scan.ignored_columns}
        try:
            return asdict(
                dataset.write_cache(cache / name, source.path, entries, source.limits, **findings)
            )
        finally:
            shutil.rmtree(work, ignore_errors=True)

    return dataset.DatasetSummary(**ranks.run_on_rank0(join))


def find_v1_cache(source: TextPairFile, cache: Path) -> dataset.DatasetSummary | None:
    """Returns the file's pairs as elasticd 0.1.0 cached them, for a run that began on those.

    That release dropped a prompt that was in another column than `prompt`. Such pairs are not
    returned, because no run should go on with them.
    """
    folder = dataset.dataset_cache_dir(cache, source.cache_key(cache), source.limits, format=1)
    summary = dataset.find_cached(folder, source.path)
    if summary is None:
        return None
    try:
        _, row = next(source.read_rows())
    except readers.BadRowError:  # that release accepted more spellings of CSV
        return summary
    prompt_columns = ("question", "instruction", "input", "conversations")
    is_implicit = not row.get("prompt") and isinstance(row.get("chosen"), str)
    return None if is_implicit and any(map(row.get, prompt_columns)) else summary


def _scan_file(source: TextPairFile) -> _FileStats:
    counts = Counter[str]()
    ignored: dict[str, None] = {}  # in order
    first_without_prompt = None
    for line, row in source.read_rows():
        pair = _parse_row(source, line, row, source.strings_are_chat)
        counts["rows"] += 1
        if not pair.prompt:
            first_without_prompt = first_without_prompt or line
        counts["explicit prompt"] += isinstance(pair, ChatPair) or bool(row.get("prompt"))
        if isinstance(pair, TextPair):
            counts["short"] += not row.get("prompt") and pair.has_short_prompt
        elif row.get("system") or row.get("input"):
            counts["chat by column"] += 1
        if len(ignored) < _MAX_IGNORED_COLUMNS:
            ignored |= dict.fromkeys(name[:100] for name in row_layouts.unknown_columns(row))
    if first_without_prompt and counts["explicit prompt"]:
        problem = "there is no prompt, although other rows have one: add it, or remove the row"
        raise readers.BadRowError(source.path, first_without_prompt, problem)
    # Where only some rows have a system prompt, the others must be formatted like them.
    strings_are_chat = source.strings_are_chat or counts["chat by column"] > 0
    names = [*ignored][:_MAX_IGNORED_COLUMNS]
    return _FileStats(counts["rows"], strings_are_chat, counts["short"], names)


def _parse_row(
    source: TextPairFile, line: int, row: row_layouts.DataRow, is_chat: bool
) -> TextPair | ChatPair:
    with readers.explain_row_errors(source.path, line):
        return row_layouts.parse_row(row, is_chat)


def _write_shards(
    source: TextPairFile, scan: _FileStats, shards: list[Path], own: set[Path]
) -> None:
    missing = {path for path in own if not path.exists()}
    if not missing:
        return
    all_rows = source.read_rows()
    for path in shards:
        shard_rows = itertools.islice(all_rows, _SHARD_ROWS)
        entries: list[dataset.PendingPair] = []
        while batch := list(itertools.islice(shard_rows, _BATCH_ROWS)):
            if path in missing:
                entries += _tokenize_batch(source, scan, batch)
        if entries:
            _write_shard(path, entries)


def _tokenize_batch(
    source: TextPairFile, scan: _FileStats, batch: Sequence[tuple[int, row_layouts.DataRow]]
) -> Iterator[dataset.PendingPair]:
    tokenizer, limit = source.tokenizer, source.limits.prompt
    pairs, formatted = [], []
    for line, row in batch:
        pairs.append(_parse_row(source, line, row, scan.strings_are_chat))
        with readers.explain_row_errors(source.path, line):
            formatted.append(tokenization.format_pair(pairs[-1], tokenizer))
    for at, tokens in enumerate(tokenization.tokenize_pairs(formatted, tokenizer)):
        line, header = batch[at][0], 0
        if limit and len(tokens.prompt) > limit:
            with readers.explain_row_errors(source.path, line):
                header = tokenization.count_header_tokens(pairs[at], tokens.prompt, tokenizer)
        pair = dataset.PreferencePair(
            *map(dataset.to_token_array, (tokens.prompt, tokens.chosen, tokens.rejected))
        )
        yield dataset.PendingPair(line, pair, header, formatted[at].template_usage)


def _write_shard(path: Path, entries: list[dataset.PendingPair]) -> None:
    parts = [part for entry in entries for part in entry.pair.segments]
    with files.atomic_write(path) as file:
        np.savez(
            file,
            tokens=np.concatenate(parts),
            lengths=[len(part) for part in parts],
            entries=[
                (entry.line, entry.header_length, entry.template_usage.value) for entry in entries
            ],
        )


def _read_shard(path: Path) -> Iterator[dataset.PendingPair]:
    with np.load(path) as shard:
        parts = np.split(shard["tokens"], np.cumsum(shard["lengths"])[:-1])
        entries = shard["entries"].tolist()
    for at, (line, header_length, format) in enumerate(entries):
        pair = dataset.PreferencePair(*parts[3 * at : 3 * at + 3])
        yield dataset.PendingPair(line, pair, header_length, tokenization.TemplateUsage(format))
