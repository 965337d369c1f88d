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
from elasticd.trainer.frameworks.call_site import TrainingCall

_MAX_CALL_SITES = 1000
# The restart budget allows three attempts, so the third can still use the trainer's checkpoint.
_MAX_UNFINISHED_LOADS = 2


class CallRecord(Struct, frozen=True):
    token: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""  # ends the directory's name
    call: str = ""  # the call site and its count. Empty once the snapshots are discarded
    source: str = ""  # this field and the next are those of `TrainingCall`
    inputs: str = ""
    has_finished: bool = False
    problem: str = ""  # why they were discarded, if they could not be restored
    unfinished_loads: int = 0  # in a row, as when a load makes a worker run out of memory
    # The calls that one generation has made from each call site, in any process.
    run_and_generation: tuple[str, int] = ("", 0)
    counts: dict[str, int] = {}
    format: Literal[1] = 1

    @property
    def is_first_call(self) -> bool:
        return sum(self.counts.values()) == 1

    def continues(self, last: "CallRecord") -> bool:
        """Returns whether this call is the one of `last`, made again after a restart."""
        has_same_inputs = self.inputs == last.inputs
        if self.call == last.call:
            # A directory's name may hold the time of the start. But after a finished call, another
            # directory may also mean that the script has gone on to its next model.
            return has_same_inputs or not last.has_finished
        # An edit may have moved the call. Most scripts make only one.
        may_have_moved = self.source != last.source and self.is_first_call and last.is_first_call
        return may_have_moved and has_same_inputs and bool(last.call) and not last.has_finished


class CallRecordFile:
    """`claim`, `finish` and `discard` may raise OSError."""

    def __init__(self, parent: Path, identity: str) -> None:
        self._path = parent / f"{identity}.json"

    def claim(self, call: TrainingCall, run_and_generation: tuple[str, int]) -> tuple[Path, str]:
        """Returns the directory of a call that begins now, and the last call's `problem`.

        Another call's snapshots are deleted. If the script has changed its order of calls, a later
        call could otherwise be mistaken for that one.
        """
        last = self._read()
        if last.unfinished_loads >= _MAX_UNFINISHED_LOADS:
            problem = f"the workers ended {last.unfinished_loads} times while loading a snapshot"
            last = replace(last, call="", problem=problem)
        counts = dict(last.counts) if last.run_and_generation == run_and_generation else {}
        counts[call.site] = counts.pop(call.site, 0) + 1
        record = CallRecord(
            token=secrets.token_hex(4),
            call=f"{call.site}-{counts[call.site]}",
            source=call.source,
            inputs=call.inputs,
            run_and_generation=run_and_generation,
            counts=dict(list(counts.items())[-_MAX_CALL_SITES:]),
        )
        if record.continues(last):
            kept = ("token", "has_finished", "unfinished_loads")
            record = replace(record, **{name: getattr(last, name) for name in kept})
        self._write(record)
        # The user may still want to read snapshots that could not be restored.
        if record.token != last.token and not last.problem:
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

    def finish(self) -> None:
        self._write(replace(self._read(), has_finished=True))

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
