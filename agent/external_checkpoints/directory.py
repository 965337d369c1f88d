"""Lists and modifies another trainer's checkpoint directory. All methods block."""

import contextlib
import errno
import fnmatch
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent import files
from elasticd.agent.external_checkpoints import accelerate_folders, layouts, run_marker, validation
from elasticd.agent.external_checkpoints.validation import CheckpointDefect, ValidationResult
from elasticd.agent.spec import SNAPSHOT_DIR_NAME, CheckpointLayout, Framework

_INCOMPLETE_SUFFIX = ".incomplete"
_UNFINISHED_SUFFIXES = (_INCOMPLETE_SUFFIX, ".tmp", ".temp", ".part", ".partial")
# What mounts of object stores return for a rename that they do not support.
_CANNOT_RENAME_ERRORS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EPERM, errno.EMFILE)


@dataclass(frozen=True)
class DirectoryEntry:
    """A file or directory whose name matches the layout. Times are Unix nanoseconds."""

    name: str
    saved_at_ns: int  # of its newest tensor file, so that an evaluation's results do not count
    changed_at_ns: int  # of its newest file
    is_pointer: bool

    @property
    def is_outside(self) -> bool:
        """Whether the entry is in a further directory. Its name is then an absolute path."""
        return os.path.isabs(self.name)


class ExternalDirectory:
    def __init__(self, path: Path, layout: CheckpointLayout) -> None:
        self.path = path
        self.layout = layout
        self._validation_cache: dict[DirectoryEntry, ValidationResult] = {}

    def covers(self, directory: Path) -> bool:
        """Returns whether the layout's patterns find the checkpoints in that directory."""
        path = Path(os.path.relpath(directory.resolve(), self.path.resolve()))
        parents = (Path(pattern).parent.parts for pattern in self.layout.patterns)
        return ".." not in path.parts and any(
            len(parts) == len(path.parts) and all(map(fnmatch.fnmatchcase, path.parts, parts))
            for parts in parents
        )

    def list_entries(self, further_directories: Sequence[str] = ()) -> list[DirectoryEntry]:
        """Returns the possible checkpoints and the pointer file, newest first."""
        # Raise if the directory is unreadable. `glob` would treat it as empty.
        with contextlib.suppress(FileNotFoundError):
            os.listdir(self.path)
        paths = {path for pattern in self.layout.patterns for path in self.path.glob(pattern)}
        paths |= {self.path / name for name in (self.layout.pointer, self.read_pointer()) if name}
        names = {str(path.relative_to(self.path)) for path in paths}
        for directory in further_directories:
            patterns = {Path(pattern).name for pattern in self.layout.patterns}
            names |= {str(path) for pattern in patterns for path in Path(directory).glob(pattern)}
        entries = []
        for name in sorted(names, reverse=True):
            path = self.path / name
            is_ignored = path.suffix in _UNFINISHED_SUFFIXES or path.name == run_marker.FILE_NAME
            if is_ignored or SNAPSHOT_DIR_NAME in Path(name).parts or path.is_symlink():
                continue
            with contextlib.suppress(FileNotFoundError):  # the trainer is removing it
                entries.append(self._stat_entry(name))
        entries.sort(key=lambda entry: entry.saved_at_ns, reverse=True)
        if self._is_ordered_by_name(entries):
            entries.sort(
                key=lambda entry: layouts.parse_step(Path(entry.name).name) or 0, reverse=True
            )
        cache = self._validation_cache
        self._validation_cache = {entry: cache[entry] for entry in entries if entry in cache}
        return entries

    def validate(self, entry: DirectoryEntry) -> ValidationResult:
        """Validates a checkpoint. A complete one's result is cached until the entry changes."""
        if cached := self._validation_cache.get(entry):
            return cached
        result = validation.validate(self.path / entry.name, self.layout)
        if result.defect is not CheckpointDefect.INCOMPLETE:
            self._validation_cache[entry] = result
        return result

    def clear_cache(self) -> None:
        self._validation_cache.clear()

    def read_pointer(self) -> str | None:
        return layouts.read_pointer(self.path, self.layout)

    def write_pointer(self, name: str | None) -> None:
        """Points the pointer file at this checkpoint. For None, sets the pointer file aside."""
        pointer = self.layout.pointer
        if self.layout.framework is Framework.MEGATRON and not self._is_latest_train_state(name):
            self.mark_incomplete(layouts.MEGATRON_TRAIN_STATE)
        if pointer is None or name == self.read_pointer():
            return
        if name is None:
            self.mark_incomplete(pointer)
        else:
            files.write_atomically(self.path / pointer, layouts.format_pointer(name, self.layout))

    def mark_incomplete(self, name: str) -> None:
        """Renames an entry, so that neither the trainer nor a later scan finds it."""
        path = self.path / name
        # Accelerate would load the renamed folder, if that stayed among its checkpoints.
        stem = path.parents[1] / path.name if accelerate_folders.is_automatic(path) else path
        with contextlib.suppress(FileNotFoundError):
            path.rename(f"{stem}.{secrets.token_hex(3)}{_INCOMPLETE_SUFFIX}")

    def try_to_mark_incomplete(self, name: str) -> bool:
        """Returns False if the file system has no such rename, which must not stop a restart."""
        try:
            self.mark_incomplete(name)
        except OSError as error:
            if error.errno in _CANNOT_RENAME_ERRORS:
                return False
            raise
        return True

    def _is_ordered_by_name(self, entries: list[DirectoryEntry]) -> bool:
        if self.layout.framework is Framework.ACCELERATE:
            return accelerate_folders.are_numbered_alike([entry.name for entry in entries])
        return self.layout.framework in (Framework.MEGATRON, Framework.HUGGING_FACE)

    def _is_latest_train_state(self, name: str | None) -> bool:
        """Returns whether Megatron's second pointer is a whole copy of this checkpoint's state."""
        latest = self.path / layouts.MEGATRON_TRAIN_STATE
        with contextlib.suppress(FileNotFoundError):
            if name:
                return latest.read_bytes() == (self.path / name / "train_state.pt").read_bytes()
        return False

    def _stat_entry(self, name: str) -> DirectoryEntry:
        path = self.path / name
        mtimes = {file: file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}
        changed_at_ns = max(mtimes.values(), default=path.stat().st_mtime_ns)
        tensor_mtimes = [
            mtimes[file] for file in mtimes if file.suffix in validation.TENSOR_SUFFIXES
        ]
        return DirectoryEntry(
            name=name,
            saved_at_ns=max(tensor_mtimes, default=changed_at_ns),
            changed_at_ns=changed_at_ns,
            is_pointer=name == self.layout.pointer,
        )
