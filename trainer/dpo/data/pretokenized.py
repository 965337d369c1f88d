"""Token pairs: pairs whose completions are already tokens, such as audio. Three files hold them.

NAME.bin     rows x row_length x streams tokens, without a header
NAME.jsonl   the metas file: each row's `text` (the prompt) and `length`
NAME.json    the info file: dtype, vocabulary, row_length, streams, and the `pairs` of rows
"""

import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import ijson
import numpy as np
from pydantic import BaseModel, Field, ValidationError

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.data import dataset, readers
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer, FormattedText
from elasticd.trainer.dpo.errors import InputError, explain_write_errors

# A row's line in the metas file, its length, and the start and end of its text.
_META_ENTRY = struct.Struct("<4q")


class TokenFileInfo(BaseModel):
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]
    vocabulary: int = Field(ge=1, le=1 << 24)
    row_length: int = Field(ge=1)
    streams: int = Field(1, ge=1)

    @property
    def row_bytes(self) -> int:
        return self.row_length * self.streams * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class TokenFile:
    """The .bin file, of which the model uses the first `modeled_streams` streams."""

    path: Path
    info: TokenFileInfo
    modeled_streams: int

    def read_row(self, number: int) -> dataset.TokenArray:
        """Maps only that row, so that the process's memory does not grow with the file."""
        shape = (self.info.row_length, self.info.streams)
        row = np.memmap(self.path, self.info.dtype, "r", number * self.info.row_bytes, shape)
        return np.array(row[:, : self.modeled_streams], np.int64)

    def read_model_tokens(self, number: int) -> dataset.TokenArray:
        """Returns a row with each stream's tokens shifted to the model's ids.

        The first stream follows the text's tokens in a shared table. In the other streams, 0 is
        reserved for "no token".
        """
        tokens = self.read_row(number)
        tokens += [ByteTokenizer.VOCAB_SIZE] + [1] * (self.modeled_streams - 1)
        return tokens

    @property
    def vocabulary_sizes(self) -> tuple[int, ...]:
        size = self.info.vocabulary
        return (ByteTokenizer.VOCAB_SIZE + size, *[1 + size] * (self.modeled_streams - 1))


def read_info(path: Path, row_length: int | None, streams: int | None) -> TokenFileInfo:
    """Reads the info file. The sizes from the flags fill its gaps, and must not contradict it."""
    values: dict[str, Any] = {}
    with readers.open_text(path) as file, readers.explain_json_errors(file):
        for name, event, value in ijson.parse(file):
            if name in TokenFileInfo.model_fields and event in ("string", "number"):
                values[name] = value
            if len(values) == len(TokenFileInfo.model_fields):
                break
    if row_length is not None and values.setdefault("row_length", row_length) != row_length:
        raise InputError(
            f"--t_data_memmap is {row_length}, but {path} has row_length {values['row_length']}"
        )
    if streams is not None and values.setdefault("streams", streams) != streams:
        raise InputError(
            f"--data_coarse_n_codebooks is {streams - 1}, but {path} has streams "
            f"{values['streams']}: the flag counts the streams beyond the first"
        )
    try:
        return TokenFileInfo.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(f"{path}: {error['loc'][0]}: {error['msg']}") from None


def build_cache(
    tokens: TokenFile,
    metas_path: Path,
    info_path: Path,
    limits: dataset.LengthLimits,
    cache_dir: Path,
    earlier_format: int | None = None,
) -> dataset.DatasetSummary:
    """Checks the files and caches the prompts, unless they are cached already.

    A cache in `earlier_format` is preferred, if there is one.
    """
    paths = (tokens.path, metas_path, info_path)
    digests = [files.content_digest(path, cache_dir) for path in paths]
    key = (digests, tokens.info.model_dump(), tokens.modeled_streams)
    if earlier_format:
        directory = dataset.dataset_cache_dir(cache_dir, key, limits, earlier_format)
        if summary := dataset.find_cached(directory, metas_path):
            return summary
    directory = dataset.dataset_cache_dir(cache_dir, key, limits)
    if summary := dataset.find_cached(directory, metas_path):
        return summary
    entries = _read_pairs(tokens, metas_path, info_path, cache_dir)
    return dataset.write_cache(directory, metas_path, entries, limits)


class _MetasIndex:
    """The metas file, copied to two temporary files so that rows can be read in any order."""

    def __init__(self, path: Path, row_length: int, index: IO[bytes], texts: IO[bytes]) -> None:
        self.path = path
        self._index = index
        self._texts = texts
        for line, meta in readers.read_rows(path, ("text", "length")):
            text, length = meta.get("text"), meta.get("length")
            if not (isinstance(text, str) and type(length) is int and 0 <= length <= row_length):
                problem = f"the row needs a text, and a length from 0 to {row_length}"
                raise readers.BadRowError(path, line, problem)
            start = texts.tell()
            end = start + texts.write(text.encode(errors="replace"))
            index.write(_META_ENTRY.pack(line, length, start, end))
        self.rows = index.tell() // _META_ENTRY.size

    def read(self, row: int) -> tuple[int, int, str]:
        """Returns the row's line, length and text."""
        self._index.seek(row * _META_ENTRY.size)
        line, length, start, end = _META_ENTRY.unpack(self._index.read(_META_ENTRY.size))
        self._texts.seek(start)
        return line, length, self._texts.read(end - start).decode()


def _read_pairs(
    tokens: TokenFile, metas_path: Path, info_path: Path, cache_dir: Path
) -> Iterator[dataset.PendingPair]:
    info = tokens.info
    with (
        explain_write_errors(cache_dir),
        tempfile.TemporaryFile(dir=cache_dir) as index,
        tempfile.TemporaryFile(dir=cache_dir) as texts,
    ):
        metas = _MetasIndex(metas_path, info.row_length, index, texts)
        size = tokens.path.stat().st_size
        expected_size = metas.rows * info.row_bytes
        if size != expected_size:
            raise InputError(
                f"{tokens.path} has {size} bytes, but the {metas.rows} rows of {metas_path}, each "
                f"of {info.row_length} x {info.streams} {info.dtype}, take {expected_size} bytes: "
                "check that the three files belong together"
            )
        for rows in _read_paired_rows(info_path, metas.rows):
            yield _load_pair(tokens, metas, rows)


def _read_paired_rows(info_path: Path, row_count: int) -> Iterator[tuple[int, int]]:
    with readers.open_text(info_path) as file, readers.explain_json_errors(file):
        for number, pair in enumerate(ijson.items(file, "pairs.item"), 1):
            is_pair = isinstance(pair, list) and len(pair) == 2
            if not (is_pair and all(type(row) is int and 0 <= row < row_count for row in pair)):
                raise InputError(
                    f"{info_path}: pair {number} must be two rows from 0 to {row_count - 1}"
                )
            yield pair[0], pair[1]


def _load_pair(tokens: TokenFile, metas: _MetasIndex, rows: tuple[int, int]) -> dataset.PendingPair:
    line, text, chosen = _load_row(tokens, metas, rows[0])
    rejected_line, rejected_text, rejected = _load_row(tokens, metas, rows[1])
    if text != rejected_text:
        problem = f"the paired row at line {rejected_line} has a different text: make them equal"
        raise readers.BadRowError(metas.path, line, problem)
    (prompt,) = ByteTokenizer().encode([FormattedText(text, is_complete=False, is_chat=False)])
    pair = dataset.PreferencePair(dataset.to_token_array(prompt), chosen, rejected)
    return dataset.PendingPair(line, pair, stored_rows=rows)


def _load_row(
    tokens: TokenFile, metas: _MetasIndex, row: int
) -> tuple[int, str, dataset.TokenArray]:
    line, length, text = metas.read(row)
    completion = tokens.read_row(row)[:length]
    vocabulary = tokens.info.vocabulary
    if length and not 0 <= completion.min() <= completion.max() < vocabulary:
        problem = f"row {row} of {tokens.path} has a token outside the vocabulary of {vocabulary}"
        raise readers.BadRowError(metas.path, line, problem)
    return line, text, completion
