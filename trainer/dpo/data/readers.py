"""Reads the rows of a JSON Lines, JSON, CSV or Parquet file, one at a time.

Each row comes with its line number, or with its row number in a Parquet file, for error messages.
"""

import bz2
import contextlib
import csv
import gzip
import itertools
import json
import lzma
import math
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.errors import InputError, explain_read_errors, import_optional

MAX_ROW_CHARS = 4 << 20

_ROW_TOO_LONG = (
    f"the row has over {MAX_ROW_CHARS:,} characters: shorten it, or put each row on its own line"
)
_QUOTING_HINT = "enclose a field that contains quotes in quotes, and double the inner ones"
_READ_CHUNK_CHARS = 1 << 16
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_MAX_TITLE_LINES = 100
_PARQUET_MAGIC = b"PAR1"
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# The first bytes of files that are not UTF-8 text. They only improve the error message.
_UNSUPPORTED_FORMATS = {
    (b"\xff\xfe", b"\xfe\xff"): "UTF-16 text: save it as UTF-8, or run `iconv -f UTF-16 -t UTF-8`",
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ"): "compressed: end its name with .gz, .bz2 or .xz",
    (b"\x28\xb5\x2f\xfd",): "compressed with zstd: unpack it with `zstd -d`",
    (b"PK\x03\x04",): "a ZIP archive or an Excel workbook: unpack it, or save it as CSV",
    (b"\xff\xff\xff\xff",): "an Arrow file: save the data set with to_parquet",
}

NumberedRows = Iterator[tuple[int, Any]]


class BadRowError(InputError):
    def __init__(self, path: Path, number: int, problem: object) -> None:
        super().__init__(f"{row_location(path, number)}: {problem}")


class TextFile:
    """A text file that counts its lines, and refuses a row that is too long to hold in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path = path
        self.line = 1  # the line of the last text that was read
        self._file = file
        self._line_breaks = 0
        self._row_line = 1
        self._row_chars_left = math.inf

    def __iter__(self) -> Iterator[str]:
        while text := self._read_line(MAX_ROW_CHARS + 1):
            if len(text) > MAX_ROW_CHARS:
                raise BadRowError(self.path, self.line, _ROW_TOO_LONG)
            yield text

    def read(self, size: int) -> bytes:
        """Gives ijson at most one line at a time, so that `line` is that of its latest event."""
        if self._row_chars_left < 0:
            raise BadRowError(self.path, self._row_line, _ROW_TOO_LONG)
        text = self._read_line(size)
        self._row_chars_left -= len(text)
        return text.encode()

    def start_row(self) -> None:
        """Limits `read` to the length of one row, from here until the next call."""
        self._row_line = self.line
        self._row_chars_left = MAX_ROW_CHARS

    def _read_line(self, max_chars: int) -> str:
        try:
            text = self._file.readline(max_chars)
        except UnicodeDecodeError as error:
            # The decoder reads ahead, so the bad byte may be several lines further on.
            line = self._line_breaks + len(error.object[: error.start + 1].splitlines())
            raise BadRowError(self.path, line, "not UTF-8: save the file as UTF-8") from None
        if text:
            self.line = self._line_breaks + 1
            self._line_breaks += text.endswith("\n")
        return text


def row_location(path: Path, number: int) -> str:
    return f"{path}, {row_label(path, number)}"


def row_label(path: Path, number: int) -> str:
    return f"row {number}" if path.suffix.lower() == ".parquet" else f"line {number}"


@contextlib.contextmanager
def explain_row_errors(path: Path, number: int) -> Iterator[None]:
    """Turns a ValueError into an error that names the file and the row."""
    try:
        yield
    except ValueError as error:
        raise BadRowError(path, number, error) from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Opens a UTF-8 file, which may be compressed. Errors from reading it become InputErrors."""
    opener = _DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with explain_read_errors(path), opener(path, "rt", encoding="utf-8-sig") as file:
            _reject_unsupported_format(path, file.buffer.peek(64))
            yield TextFile(path, file)
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is corrupt ({error}): copy it again") from None


@contextlib.contextmanager
def explain_json_errors(file: TextFile) -> Iterator[None]:
    try:
        yield
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).partition("\n")[0][:200]
        fix = "check that the file is complete, and has no NaN or trailing comma"
        raise BadRowError(file.path, file.line, f"not JSON ({cause}): {fix}") from None


def read_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row's number and the row, with its column names in lower case.

    Columns that are not in `columns` have the value None.
    """
    for number, row in _read_raw_rows(path, columns):
        if not isinstance(row, dict):
            raise BadRowError(path, number, "not an object: each row must name its columns")
        wanted = {key: name for key in row if (name := _normalize_column(key)) in columns}
        if len(set(wanted.values())) < len(wanted):
            problem = f"a column appears twice ({', '.join(wanted)}): remove one"
            raise BadRowError(path, number, problem)
        all_names = filter(None, map(_normalize_column, row))
        yield number, dict.fromkeys(all_names) | {name: row[key] for key, name in wanted.items()}


def _normalize_column(key: object) -> str:
    return str(key).strip().lower()


def _read_raw_rows(path: Path, columns: Collection[str]) -> NumberedRows:
    with explain_read_errors(path), path.open("rb") as raw:
        first_bytes = raw.peek()
    files.reject_lfs_pointer(path, first_bytes)
    if first_bytes.startswith(_PARQUET_MAGIC):
        yield from _read_parquet(path, columns)
        return
    is_compressed = path.suffix.lower() in _DECOMPRESSORS
    suffix = Path(path.stem if is_compressed else path.name).suffix.lower()
    with open_text(path) as file:
        if suffix in (".csv", ".tsv"):
            yield from _read_csv(file, columns)
        elif suffix == ".json":
            yield from _read_json(file)
        else:
            yield from _read_json_lines(file)


def _reject_unsupported_format(path: Path, first_bytes: bytes) -> None:
    files.reject_lfs_pointer(path, first_bytes)
    for magic_numbers, problem in _UNSUPPORTED_FORMATS.items():
        if first_bytes.startswith(magic_numbers):
            raise InputError(f"{path} is {problem}")


def _read_json_lines(file: TextFile) -> NumberedRows:
    for line in file:
        # Files that were concatenated have a byte-order mark at the start of each.
        if text := line.strip().removeprefix("\ufeff"):
            try:
                yield file.line, json.loads(text)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deep or too long")
                fix = "put each row on one line, or name the file .json, .csv or .parquet"
                raise BadRowError(file.path, file.line, f"not JSON ({cause}): {fix}") from None


def _read_json(file: TextFile) -> NumberedRows:
    """Reads an array of rows, or one row after another."""
    events = _read_json_events(file)
    is_in_array = False
    file.start_row()
    with explain_json_errors(file):
        for event, value in events:
            if event == "end_array" or (event == "start_array" and not is_in_array):
                is_in_array = not is_in_array
                continue
            line = file.line
            file.start_row()
            row = _build_json_value(itertools.chain([(event, value)], events))
            yield line, row


def _read_json_events(file: TextFile) -> Iterator[tuple[str, Any]]:
    events = ijson.sendable_list()
    # ijson's C backends silently replace half of a surrogate pair, and refuse large integers.
    backend = ijson.get_backend("python")
    parser = backend.basic_parse_coro(events, multiple_values=True, use_float=True)
    try:
        while chunk := file.read(_READ_CHUNK_CHARS):
            parser.send(chunk)
            yield from events
            events.clear()
        parser.close()
        yield from events
    finally:
        # A parser that is abandoned inside a string would print a traceback when it is collected.
        with contextlib.suppress(ijson.JSONError):
            parser.close()


def _build_json_value(events: Iterator[tuple[str, Any]]) -> Any:
    """Consumes the ijson events of one value, and returns that value."""
    builder = ijson.ObjectBuilder()
    depth = 0
    for event, value in events:
        builder.event(event, value)
        depth += _DEPTH_CHANGES.get(event, 0)
        if not depth:
            break
    return builder.value


def _read_csv(file: TextFile, columns: Collection[str]) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    separator, header = _find_csv_header(file, columns)
    names = [_normalize_column(cell) for cell in header]
    for name in columns:
        if names.count(name) > 1:
            raise BadRowError(file.path, file.line, f"the column {name} appears twice: remove one")
    row_lines: list[str] = []  # a quoted field can span several lines

    def read_lines() -> Iterator[str]:
        for line in file:
            row_lines.append(line)
            yield line

    number = file.line + 1
    try:
        for cells in csv.reader(read_lines(), delimiter=separator, strict=True):
            if any(cell.strip() for cell in cells):
                with explain_row_errors(file.path, number):
                    _check_csv_row(cells, row_lines, separator, header)
                yield number, dict(zip(header, cells, strict=True))
            number = file.line + 1
            row_lines.clear()
    except csv.Error as error:
        raise BadRowError(file.path, number, f"not CSV ({error}): {_QUOTING_HINT}") from None


def _find_csv_header(file: TextFile, columns: Collection[str]) -> tuple[str, list[str]]:
    """Returns the separator and the cells of the first line that names two of `columns`.

    Spreadsheets choose the separator by locale, and may have a title above the header.
    """
    for line in itertools.islice(file, _MAX_TITLE_LINES):
        for separator in ",;\t|":
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator), [])
                if sum(_normalize_column(cell) in columns for cell in cells) > 1:
                    return separator, cells
    examples = ", ".join([*columns][:3])
    raise BadRowError(file.path, 1, f"no header: name the columns, such as {examples}")


def _check_csv_row(cells: list[str], lines: list[str], separator: str, header: list[str]) -> None:
    """Raises ValueError if a row does not match the header, or is ambiguous."""
    if all(cell.startswith(" ") for cell in header[1:] + cells[1:]):
        raise ValueError(
            f"a space follows each {separator!r}, as in the header, and may or may not be text: "
            "remove those spaces, or remove only the header's to keep the others as text"
        )
    if any(cell.startswith(" ") and cell.lstrip().startswith('"') for cell in cells):
        without_spaces = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        if [*map(str.lstrip, without_spaces)] != [*map(str.lstrip, cells)]:
            raise ValueError(
                f"there is a space between {separator!r} and a quote, so the quotes would be read "
                "as text: remove the space, or move it inside the quotes"
            )
    if len(cells) != len(header):
        raise ValueError(
            f"{len(cells)} fields, but the header has {len(header)}: enclose text that contains "
            f"{separator!r} in quotes"
        )
    # Tab-separated files are often written without quoting, so a stray quote can join two rows.
    # Commas and semicolons are too common in text for this check.
    filled = [line for line in lines if line.strip()]
    if separator not in "\t|" or len(filled) < 2:
        return
    if all(line.count(separator) == len(header) - 1 for line in filled):
        raise ValueError(
            f"a quote joins {len(filled)} lines that each look like a row: {_QUOTING_HINT}"
        )


def _read_parquet(path: Path, columns: Collection[str]) -> NumberedRows:
    parquet = import_optional("pyarrow.parquet", "parquet", "a Parquet file")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = [name for name in names if _normalize_column(name) in columns]
            batches = file.iter_batches(64, columns=wanted, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if sum(len(str(value)) for value in row.values()) > MAX_ROW_CHARS:
                    raise BadRowError(path, number, _ROW_TOO_LONG)
                yield number, dict.fromkeys(names) | _without_nulls(row)
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is corrupt ({error}): copy it again") from None


def _without_nulls(value: Any) -> Any:
    """Removes the null keys with which Parquet gives all objects of a column the same schema."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
