"""Records which training call the snapshots of one identity belong to. Only rank 0 uses it.

    IDENTITY.json     the record
    IDENTITY-1f0c9a/  the directory of that call's snapshots, with a random name

The agents identify a snapshot by its directory, also in memory. A new directory therefore puts all
earlier snapshots out of reach at once, on every node.
"""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from elasticd.agent import files

_MAX_CALL_SITES = 1000
# The restart budget allows three attempts, so the third can still use the trainer's checkpoint.
_MAX_UNFINISHED_LOADS = 2


class CallRecord(Struct, frozen=True):
    token: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""  # ends the directory's name
    call: str = ""  # the call site and its count. Empty once the snapshots are discarded
    problem: str = ""  # why they were discarded, if they could not be restored
    unfinished_loads: int = 0  # in a row, as when a load makes a worker run out of memory
    # The calls that one generation has made from each call site, in any process.
    run_and_generation: tuple[str, int] = ("", 0)
    counts: dict[str, int] = {}
    format: Literal[1] = 1


class CallRecordFile:
    """`claim` and `discard` may raise OSError."""

    def __init__(self, parent: Path, identity: str) -> None:
        self._path = parent / f"{identity}.json"

    def claim(self, site: str, run_and_generation: tuple[str, int]) -> tuple[Path, str]:
        """Returns the directory of a call that begins now, and the last call's `problem`.

        Another call's snapshots are deleted. If the script has changed its order of calls, a later
        call could otherwise be mistaken for that one.
        """
        last = self._read()
        if last.unfinished_loads >= _MAX_UNFINISHED_LOADS:
            problem = f"the workers ended {last.unfinished_loads} times while loading a snapshot"
            last = replace(last, call="", problem=problem)
        counts = dict(last.counts) if last.run_and_generation == run_and_generation else {}
        counts[site] = counts.pop(site, 0) + 1
        call = f"{site}-{counts[site]}"
        counts = dict(list(counts.items())[-_MAX_CALL_SITES:])
        record = last if call == last.call else CallRecord(secrets.token_hex(4), call)
        self._write(replace(record, run_and_generation=run_and_generation, counts=counts))
        if record is not last and not last.problem:  # the user may still want to read those
            shutil.rmtree(self._directory(last), ignore_errors=True)
        return self._directory(record), last.problem

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Counts the load as unfinished, unless the block ends normally."""
        record = CallRecord()
        with contextlib.suppress(OSError):
            record = self._read()
            self._write(replace(record, unfinished_loads=record.unfinished_loads + 1))
        yield
        with contextlib.suppress(OSError):
            self._write(replace(record, unfinished_loads=0))

    def discard(self, problem: str = "") -> None:
        """Keeps all later calls from restoring the current snapshots."""
        self._write(replace(self._read(), call="", problem=problem))

    def _directory(self, record: CallRecord) -> Path:
        return self._path.with_name(f"{self._path.stem}-{record.token}")

    def _read(self) -> CallRecord:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=CallRecord)
        return CallRecord()

    def _write(self, record: CallRecord) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self._path, msgspec.json.encode(record).decode())
