"""Reads the rows of a JSON Lines, JSON, CSV or Parquet file, one at a time."""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.errors import InputError, explain_read_errors, import_optional

MAX_ROW_CHARS = 4 << 20
_ROW_TOO_LONG = (
    f"over {MAX_ROW_CHARS:,} characters: shorten it, or put each row on a line of its own"
)
_QUOTING_HINT = "put a field that has quotes in quotes, and double the inner ones"
_READ_CHUNK_CHARS = 1 << 16
_MAX_TITLE_LINES = 100
_UNDECODED = re.compile("[\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_PARQUET_MAGIC = b"PAR1"
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bz2|xz)$")
_UNSUPPORTED_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it with `zstd -d`",
    b"PK\x03\x04": "a ZIP archive or an Excel workbook: unpack it, or save it as CSV",
    b"\xff\xff\xff\xff": "an Arrow file: save the data set with to_parquet",
}

NumberedRows = Iterator[tuple[int, Any]]  # with the line that each begins on


class BadRowError(InputError):
    def __init__(self, path: Path, number: int, problem: object) -> None:
        super().__init__(f"{row_location(path, number)}: {problem}")


def row_location(path: Path, number: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {number}"


@contextlib.contextmanager
def explain_row_errors(path: Path, number: int) -> Iterator[None]:
    """Names the row in a ValueError that the block raises."""
    try:
        yield
    except ValueError as error:
        raise BadRowError(path, number, error) from None


def read_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row with its names in lower case. Only `columns` have values; others are None."""
    for number, row in _read_raw_rows(path, columns):
        if not isinstance(row, dict):
            raise BadRowError(path, number, "not an object: each row must name its columns")
        names = {key: name for key in row if (name := _normalize_column(key)) in columns}
        if len(set(names.values())) < len(names):
            raise BadRowError(
                path, number, f"a column is there twice ({', '.join(names)}): drop one"
            )
        values = {name: row[key] for key, name in names.items()}
        yield number, dict.fromkeys(filter(None, map(_normalize_column, row))) | values


def _normalize_column(key: object) -> str:
    return str(key).strip().lower()


def _read_raw_rows(path: Path, columns: Collection[str]) -> NumberedRows:
    with explain_read_errors(path), path.open("rb") as raw:
        start = raw.peek()
        files.reject_lfs_pointer(path, start)
        if start.startswith(_PARQUET_MAGIC):
            yield from _read_parquet(path, columns)
            return
        for magic, problem in _UNSUPPORTED_FORMATS.items():
            if start.startswith(magic):
                raise InputError(f"{path} is {problem}")
        source: Any = raw
        for magic, decompress in _DECOMPRESSORS.items():
            if start.startswith(magic):
                source = decompress(raw)
        try:
            is_wide = source.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            file = io.TextIOWrapper(source, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")
            kind = Path(_COMPRESSED_SUFFIX.sub("", path.name.lower())).suffix
            if kind in (".csv", ".tsv"):
                yield from _read_csv(path, file, columns)
            else:
                yield from (_read_json if kind == ".json" else _read_json_lines)(path, file)
        except (EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
            raise InputError(f"{path} is damaged ({error}): copy it again") from None


def _read_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        _check_text(path, number, line)
        yield number, line


def _check_text(path: Path, number: int, text: str) -> None:
    if len(text) > MAX_ROW_CHARS:
        raise BadRowError(path, number, _ROW_TOO_LONG)
    if not text.isascii() and (found := _UNDECODED.search(text)):
        number += text.count("\n", 0, found.start())
        raise BadRowError(path, number, "not UTF-8: save the file as UTF-8")


def _read_json_lines(path: Path, file: TextIO) -> NumberedRows:
    for number, line in _read_lines(path, file):
        if line := line.strip().removeprefix("\ufeff"):  # files that were joined have several
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deep or too long")
                mend = "put each row on a line, or name the file .json, .csv or .parquet"
                raise BadRowError(path, number, f"not JSON ({cause}): {mend}") from None


def _read_json(path: Path, file: TextIO) -> NumberedRows:
    """An array of objects, or one object after another."""
    decoder, text, at, number = json.JSONDecoder(), "", 0, 1
    closer: str | None = None  # what must still come: "]", or "" if there is no array

    def read_on() -> bool:
        nonlocal text, at
        more = file.read(max(_READ_CHUNK_CHARS, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    while True:
        gap = _BETWEEN_ROWS.match(text, at)
        assert gap is not None
        at, number = gap.end(), number + gap[0].count("\n")
        if at == len(text):
            if read_on():
                continue
            if closer:
                raise BadRowError(path, number, "the array does not end: is the file cut short?")
            return
        if (closer is None and text[at] == "[") or text[at] == closer:
            closer, at = "]" if closer is None else "", at + 1
            continue
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            inside = text.count("\n", at, getattr(error, "pos", at))
            is_at_end = getattr(error, "pos", 0) > len(text) - 16 or "Unterminated" in str(error)
            if is_at_end and len(text) - at > MAX_ROW_CHARS:
                raise BadRowError(path, number, _ROW_TOO_LONG) from None
            if is_at_end and read_on():
                continue
            cause = getattr(error, "msg", "too deep or too long")
            raise BadRowError(path, number + inside, f"not JSON ({cause})") from None
        _check_text(path, number, text[at:end])
        yield number, row
        closer, at, number = closer or "", end, number + text.count("\n", at, end)


def _read_csv(path: Path, file: TextIO, columns: Collection[str]) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _read_lines(path, file)
    first, mark, header = _find_csv_header(path, lines, columns)
    number = first + 1
    if twice := [name for name in columns if [*map(_normalize_column, header)].count(name) > 1]:
        raise BadRowError(path, first, f"the column {twice[0]} is there twice: drop one")
    record_lines: list[str] = []

    def remembered_lines() -> Iterator[str]:
        for _, line in lines:
            record_lines.append(line)
            yield line

    try:
        for cells in csv.reader(remembered_lines(), delimiter=mark, strict=True):
            if any(cell.strip() for cell in cells):
                with explain_row_errors(path, number):
                    _check_csv_row(cells, record_lines, mark, header)
                yield number, dict(zip(header, cells, strict=True))
            number += len(record_lines)
            record_lines.clear()
    except csv.Error as error:
        raise BadRowError(path, number, f"not CSV ({error}): {_QUOTING_HINT}") from None


def _check_csv_row(cells: list[str], lines: list[str], mark: str, header: list[str]) -> None:
    """Raises ValueError if a record does not fit the header, or can mean two things."""
    width = len(header)
    if all(cell.startswith(" ") for cell in header[1:] + cells[1:]):
        raise ValueError(
            f"a space stands after each {mark!r}, as in the header, and may or may not be text: "
            "remove those spaces, or only the header's to keep the others as text"
        )
    if any(cell.startswith(" ") and cell.lstrip().startswith('"') for cell in cells):
        without_spaces = next(csv.reader(lines, delimiter=mark, skipinitialspace=True))
        if [*map(str.lstrip, without_spaces)] != [*map(str.lstrip, cells)]:
            raise ValueError(
                f"a space stands between {mark!r} and a quote, so the quotes would be read as "
                "text: remove the space, or move it inside the quotes"
            )
    if len(cells) != width:
        raise ValueError(
            f"{len(cells)} fields, and the header has {width}: put text with {mark!r} in quotes"
        )
    # Tab-separated files are often written without quoting. Commas are too common to tell.
    filled = [line for line in lines if line.strip()]
    if mark in "\t|" and len(filled) > 1 and all(x.count(mark) == width - 1 for x in filled):
        raise ValueError(
            f"a quote joins {len(filled)} lines that each look like a row of their own: {_QUOTING_HINT}"
        )


def _find_csv_header(
    path: Path, lines: Iterator[tuple[int, str]], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """Returns its line, the separator and the names. A spreadsheet may put a title above it."""
    for number, line in itertools.islice(lines, _MAX_TITLE_LINES):
        for mark in ",;\t|":
            with contextlib.suppress(csv.Error):
                names = next(csv.reader([line], delimiter=mark), [])
                if sum(_normalize_column(cell) in columns for cell in names) > 1:
                    return number, mark, names
    raise BadRowError(path, 1, f"no header: name the columns, such as {', '.join([*columns][:3])}")


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _read_parquet(path: Path, columns: Collection[str]) -> NumberedRows:
    parquet = import_optional("pyarrow.parquet", "parquet", "a Parquet file")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            wanted = [
                name for name in file.schema_arrow.names if _normalize_column(name) in columns
            ]
            batches = file.iter_batches(64, columns=wanted, use_threads=False)
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                if sum(len(str(value)) for value in row.values()) > MAX_ROW_CHARS:
                    raise BadRowError(path, number, _ROW_TOO_LONG)
                yield number, dict.fromkeys(file.schema_arrow.names) | _without_nulls(row)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is damaged ({error}): copy it again") from None
