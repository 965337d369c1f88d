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

from elasticd.trainer.dpo import data, files, rows
from elasticd.trainer.dpo.errors import InputError, reading, writing
from elasticd.trainer.dpo.texts import ByteTokenizer, Text

_META = struct.Struct("<4q")  # line, length, and where its text is and ends


class Info(BaseModel):
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]
    vocabulary: int = Field(ge=1, le=1 << 24)
    row_length: int = Field(ge=1)
    streams: int = Field(1, ge=1)

    @property
    def row_bytes(self) -> int:
        return self.row_length * self.streams * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Store:
    path: Path
    info: Info
    streams: int  # that are modelled

    def row(self, number: int) -> data.Tokens:
        """Only that row is mapped, so the process does not grow with the file."""
        shape = (self.info.row_length, self.info.streams)
        row = np.memmap(self.path, self.info.dtype, "r", number * self.info.row_bytes, shape)
        return np.array(row[:, : self.streams], np.int64)

    def for_model(self, number: int) -> data.Tokens:
        """The first stream shares its table with the text. In the others, 0 is "no token"."""
        tokens = self.row(number)
        tokens += [ByteTokenizer.SIZE] + [1] * (self.streams - 1)
        return tokens

    @property
    def vocabularies(self) -> tuple[int, ...]:
        size = self.info.vocabulary
        return (ByteTokenizer.SIZE + size, *[1 + size] * (self.streams - 1))


def read_info(path: Path, row_length: int | None, streams: int | None) -> Info:
    """The flags may give what the file leaves out, and must agree with the rest."""
    values: dict[str, Any] = {}
    for name, event, value in _json(path, ijson.parse):
        if name in Info.model_fields and event in ("string", "number"):
            values[name] = value
        if len(values) == len(Info.model_fields):
            break
    given = {"row_length": ("t_data_memmap", row_length, 0)}
    given["streams"] = ("data_coarse_n_codebooks", streams, 1)
    for name, (flag, value, less) in given.items():
        if value is not None and values.setdefault(name, value) != value:
            raise InputError(f"--{flag} is {value - less}, but {path} has {name} {values[name]}")
    try:
        return Info.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(f"{path}: {error['loc'][0]}: {error['msg']}") from None


def cache_folder(
    store: Store, metas: Path, info: Path, limits: data.Limits, cache: Path, format: int
) -> Path:
    digests = [files.content_digest(path, cache) for path in (store.path, metas, info)]
    origin = (digests, store.info.model_dump(), store.streams)
    return data.cache_folder(cache, origin, limits, format)


def prepare(
    store: Store, metas: Path, info: Path, limits: data.Limits, cache: Path
) -> data.Summary:
    folder = cache_folder(store, metas, info, limits, cache, data.FORMAT)
    entries = _entries(store, metas, info, cache)
    return data.find(folder, metas) or data.write(folder, metas, entries, limits)


def _entries(store: Store, metas: Path, info: Path, cache: Path) -> Iterator[data.Entry]:
    with (
        writing(cache),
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

        def load(row: int) -> tuple[int, str, data.Tokens]:
            index.seek(row * _META.size)
            line, length, start, end = _META.unpack(index.read(_META.size))
            tokens = store.row(row)[:length]
            if length and not 0 <= tokens.min() <= tokens.max() < store.info.vocabulary:
                problem = f"row {row} of {store.path} has a token outside the vocabulary"
                raise rows.BadRow(metas, line, f"{problem} of {store.info.vocabulary}")
            texts.seek(start)
            return line, texts.read(end - start).decode(), tokens

        for number, pair in enumerate(_json(info, lambda file: ijson.items(file, "pairs.item")), 1):
            is_pair = isinstance(pair, list) and len(pair) == 2
            if not (is_pair and all(type(row) is int and 0 <= row < count for row in pair)):
                raise InputError(f"{info}: pair {number} must be two rows from 0 to {count - 1}")
            (line, text, chosen), (other_line, other_text, rejected) = map(load, pair)
            if text != other_text:
                raise rows.BadRow(metas, line, f"its partner at line {other_line} has another text")
            (prompt,) = ByteTokenizer().encode([Text(text, is_complete=False, is_chat=False)])
            tokens = data.Pair(data.as_tokens(prompt), chosen, rejected)
            yield data.Entry(line, tokens, stored_rows=(pair[0], pair[1]))


def _index_metas(store: Store, metas: Path, index: IO[bytes], texts: IO[bytes]) -> int:
    longest = store.info.row_length
    for line, meta in rows.read(metas, ("text", "length")):
        text, length = meta.get("text"), meta.get("length")
        if not (isinstance(text, str) and type(length) is int and 0 <= length <= longest):
            raise rows.BadRow(metas, line, f"it needs a text, and a length from 0 to {longest}")
        start = texts.tell()
        index.write(
            _META.pack(line, length, start, start + texts.write(text.encode(errors="replace")))
        )
    return index.tell() // _META.size


def _json(path: Path, parse: Any) -> Iterator[Any]:
    with reading(path), path.open("rb") as file:
        files.refuse_lfs_pointer(path, file.peek())
        file.seek(3 * (file.read(3) == b"\xef\xbb\xbf"))
        try:
            yield from parse(file)
        except (ijson.JSONError, ValueError) as error:
            raise InputError(f"{path} is not JSON ({str(error).splitlines()[0]})") from None
