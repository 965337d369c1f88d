"""Lists and changes another trainer's folder of checkpoints. All of it blocks."""

import contextlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent import files
from elasticd.agent.external_checkpoints import layouts, run_marker, validation
from elasticd.agent.external_checkpoints.validation import CheckpointDefect, ValidationResult
from elasticd.agent.spec import CheckpointLayout, Framework

_INCOMPLETE_SUFFIX = ".incomplete"
_UNFINISHED_SUFFIXES = (_INCOMPLETE_SUFFIX, ".tmp", ".temp", ".part", ".partial")


@dataclass(frozen=True)
class DirectoryEntry:
    """A file or folder whose name fits the layout. Times are Unix nanoseconds."""

    name: str
    saved_at_ns: int  # of its newest tensor file, so that an evaluation's results do not count
    changed_at_ns: int  # of its newest file
    is_pointer: bool


class ExternalDirectory:
    def __init__(self, path: Path, layout: CheckpointLayout) -> None:
        self.path, self.layout = path, layout
        self._validation_cache: dict[DirectoryEntry, ValidationResult] = {}

    def list_entries(self) -> list[DirectoryEntry]:
        """Returns the possible checkpoints and the pointer file, the newest first."""
        with contextlib.suppress(FileNotFoundError):
            os.listdir(self.path)  # `glob` would take a folder that cannot be read for an empty one
        paths = {path for pattern in self.layout.patterns for path in self.path.glob(pattern)}
        paths |= {self.path / name for name in (self.layout.pointer, self.read_pointer()) if name}
        entries = []
        for path in sorted(paths, reverse=True):
            if (
                path.is_symlink()
                or path.suffix in _UNFINISHED_SUFFIXES
                or path.name == run_marker.FILE_NAME
            ):
                continue
            with contextlib.suppress(FileNotFoundError):  # the trainer is removing it
                entries.append(self._stat_entry(path))
        entries.sort(key=lambda entry: entry.saved_at_ns, reverse=True)
        if self.layout.framework in (Framework.MEGATRON, Framework.HUGGING_FACE):
            entries.sort(key=lambda entry: layouts.parse_step(entry.name) or 0, reverse=True)
        self._validation_cache = {
            e: self._validation_cache[e] for e in entries if e in self._validation_cache
        }
        return entries

    def validate(self, entry: DirectoryEntry) -> ValidationResult:
        """Reads a complete checkpoint only once, until it changes or `forget` is called."""
        found = self._validation_cache.get(entry) or validation.validate(
            self.path / entry.name, self.layout
        )
        if found.defect is not CheckpointDefect.INCOMPLETE:
            self._validation_cache[entry] = found
        return found

    def clear_cache(self) -> None:
        self._validation_cache.clear()

    def read_pointer(self) -> str | None:
        return layouts.read_pointer(self.path, self.layout)

    def write_pointer(self, name: str | None) -> None:
        """Makes the pointer name that checkpoint. For None, the pointer is set aside."""
        pointer = self.layout.pointer
        if pointer is None or name == self.read_pointer():
            return
        if self.layout.framework is Framework.MEGATRON:
            self.mark_incomplete(layouts.MEGATRON_TRAIN_STATE)
        if name is None:
            self.mark_incomplete(pointer)
        else:
            files.write_atomically(self.path / pointer, layouts.format_pointer(name, self.layout))

    def mark_incomplete(self, name: str) -> None:
        path = self.path / name
        with contextlib.suppress(FileNotFoundError):
            path.rename(f"{path}.{secrets.token_hex(3)}{_INCOMPLETE_SUFFIX}")

    def _stat_entry(self, path: Path) -> DirectoryEntry:
        times = {file: file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}
        changed_at = max(times.values(), default=path.stat().st_mtime_ns)
        of_tensors = (at for file, at in times.items() if file.suffix in validation.TENSOR_SUFFIXES)
        name = str(path.relative_to(self.path))
        saved_at = max(of_tensors, default=changed_at)
        return DirectoryEntry(name, saved_at, changed_at, is_pointer=name == self.layout.pointer)
