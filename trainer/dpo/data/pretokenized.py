"""Pairs whose completions are tokens already, as of audio. Three files hold them:

NAME.bin     rows x row_length x streams, without a header
NAME.jsonl   for each row, its `text` (the prompt) and `length`
NAME.json    dtype, vocabulary, row_length, streams, and `pairs` of a chosen and a rejected row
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
from elasticd.trainer.dpo.errors import InputError, explain_read_errors, explain_write_errors

_META_ENTRY = struct.Struct("<4q")  # line, length, and where its text is and ends


class TokenFileInfo(BaseModel):
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]
    vocabulary: int = Field(ge=1, le=1 << 24)
    row_length: int = Field(ge=1)
    streams: int = Field(1, ge=1)

    @property
    def row_bytes(self) -> int:
        return self.row_length * self.streams * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class TokenPairFiles:
    path: Path
    info: TokenFileInfo
    modeled_streams: int  # that are modelled

    def read_row(self, number: int) -> dataset.TokenArray:
        """Only that row is mapped, so the process does not grow with the file."""
        shape = (self.info.row_length, self.info.streams)
        row = np.memmap(self.path, self.info.dtype, "r", number * self.info.row_bytes, shape)
        return np.array(row[:, : self.modeled_streams], np.int64)

    def read_model_tokens(self, number: int) -> dataset.TokenArray:
        """The first stream shares its table with the text. In the others, 0 is "no token"."""
        tokens = self.read_row(number)
        tokens += [ByteTokenizer.VOCAB_SIZE] + [1] * (self.modeled_streams - 1)
        return tokens

    @property
    def vocabulary_sizes(self) -> tuple[int, ...]:
        size = self.info.vocabulary
        return (ByteTokenizer.VOCAB_SIZE + size, *[1 + size] * (self.modeled_streams - 1))


def read_info(path: Path, row_length: int | None, streams: int | None) -> TokenFileInfo:
    """The flags may give what the file leaves out, and must agree with the rest."""
    values: dict[str, Any] = {}
    for name, event, value in _stream_json(path, ijson.parse):
        if name in TokenFileInfo.model_fields and event in ("string", "number"):
            values[name] = value
        if len(values) == len(TokenFileInfo.model_fields):
            break
    given = {"row_length": ("t_data_memmap", row_length, 0)}
    given["streams"] = ("data_coarse_n_codebooks", streams, 1)
    for name, (flag, value, less) in given.items():
        if value is not None and values.setdefault(name, value) != value:
            raise InputError(f"--{flag} is {value - less}, but {path} has {name} {values[name]}")
    try:
        return TokenFileInfo.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(f"{path}: {error['loc'][0]}: {error['msg']}") from None


def token_cache_dir(
    store: TokenPairFiles,
    metas: Path,
    info: Path,
    limits: dataset.LengthLimits,
    cache: Path,
    format: int,
) -> Path:
    digests = [files.content_digest(path, cache) for path in (store.path, metas, info)]
    origin = (digests, store.info.model_dump(), store.modeled_streams)
    return dataset.dataset_cache_dir(cache, origin, limits, format)


def build_cache(
    store: TokenPairFiles, metas: Path, info: Path, limits: dataset.LengthLimits, cache: Path
) -> dataset.DatasetSummary:
    folder = token_cache_dir(store, metas, info, limits, cache, dataset.CACHE_FORMAT)
    entries = _read_pairs(store, metas, info, cache)
    return dataset.find_cached(folder, metas) or dataset.write_cache(folder, metas, entries, limits)


def _read_pairs(
    store: TokenPairFiles, metas: Path, info: Path, cache: Path
) -> Iterator[dataset.PendingPair]:
    with (
        explain_write_errors(cache),
        tempfile.TemporaryFile(dir=cache) as index,
        tempfile.TemporaryFile(dir=cache) as texts,
    ):
        count = _index_metas(store, metas, index, texts)
        size, needed = store.path.stat().st_size, count * store.info.row_bytes
        if size != needed:
            about = store.info
            raise InputError(
                f"{store.path} has {size} bytes, but the {count} rows of {metas}, each of "
                f"{about.row_length} x {about.streams} {about.dtype}, take {needed}: check that "
                "the three files belong together"
            )

        def load(row: int) -> tuple[int, str, dataset.TokenArray]:
            index.seek(row * _META_ENTRY.size)
            line, length, start, end = _META_ENTRY.unpack(index.read(_META_ENTRY.size))
            tokens = store.read_row(row)[:length]
            if length and not 0 <= tokens.min() <= tokens.max() < store.info.vocabulary:
                problem = f"row {row} of {store.path} has a token outside the vocabulary"
                raise readers.BadRowError(metas, line, f"{problem} of {store.info.vocabulary}")
            texts.seek(start)
            return line, texts.read(end - start).decode(), tokens

        for number, pair in enumerate(
            _stream_json(info, lambda file: ijson.items(file, "pairs.item")), 1
        ):
            is_pair = isinstance(pair, list) and len(pair) == 2
            if not (is_pair and all(type(row) is int and 0 <= row < count for row in pair)):
                raise InputError(f"{info}: pair {number} must be two rows from 0 to {count - 1}")
            (line, text, chosen), (other_line, other_text, rejected) = map(load, pair)
            if text != other_text:
                raise readers.BadRowError(
                    metas, line, f"its partner at line {other_line} has another text"
                )
            (prompt,) = ByteTokenizer().encode(
                [FormattedText(text, is_complete=False, is_chat=False)]
            )
            tokens = dataset.PreferencePair(dataset.to_token_array(prompt), chosen, rejected)
            yield dataset.PendingPair(line, tokens, stored_rows=(pair[0], pair[1]))


def _index_metas(store: TokenPairFiles, metas: Path, index: IO[bytes], texts: IO[bytes]) -> int:
    longest = store.info.row_length
    for line, meta in readers.read_rows(metas, ("text", "length")):
        text, length = meta.get("text"), meta.get("length")
        if not (isinstance(text, str) and type(length) is int and 0 <= length <= longest):
            raise readers.BadRowError(
                metas, line, f"it needs a text, and a length from 0 to {longest}"
            )
        start = texts.tell()
        index.write(
            _META_ENTRY.pack(
                line, length, start, start + texts.write(text.encode(errors="replace"))
            )
        )
    return index.tell() // _META_ENTRY.size


def _stream_json(path: Path, parse: Any) -> Iterator[Any]:
    with explain_read_errors(path), path.open("rb") as file:
        files.reject_lfs_pointer(path, file.peek())
        file.seek(3 * (file.read(3) == b"\xef\xbb\xbf"))
        try:
            yield from parse(file)
        except (ijson.JSONError, ValueError) as error:
            raise InputError(f"{path} is not JSON ({str(error).splitlines()[0]})") from None
