"""Lists and changes another trainer's folder of checkpoints. All of it blocks."""

import contextlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent import files
from elasticd.agent.foreign import claim, contents, layouts
from elasticd.agent.foreign.contents import Contents, Flaw
from elasticd.agent.foreign.layouts import Framework, Layout

_SET_ASIDE = ".incomplete"
_UNFINISHED_SUFFIXES = (_SET_ASIDE, ".tmp", ".temp", ".part", ".partial")


@dataclass(frozen=True)
class Entry:
    """A file or folder whose name fits the layout. Times are Unix nanoseconds."""

    name: str
    saved_at: int  # of its newest tensor file, so that an evaluation's results do not count
    changed_at: int  # of its newest file
    is_pointer: bool


class Folder:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self._inspected: dict[Entry, Contents] = {}

    def entries(self) -> list[Entry]:
        """Returns the possible checkpoints and the pointer file, the newest first."""
        with contextlib.suppress(FileNotFoundError):
            os.listdir(self.path)  # `glob` would take a folder that cannot be read for an empty one
        paths = {path for pattern in self.layout.patterns for path in self.path.glob(pattern)}
        paths |= {self.path / name for name in (self.layout.pointer, self.pointed_at()) if name}
        entries = []
        for path in sorted(paths, reverse=True):
            if path.is_symlink() or path.suffix in _UNFINISHED_SUFFIXES or path.name == claim.NAME:
                continue
            with contextlib.suppress(FileNotFoundError):  # the trainer is removing it
                entries.append(self._entry(path))
        entries.sort(key=lambda entry: entry.saved_at, reverse=True)
        if self.layout.framework in (Framework.MEGATRON, Framework.HUGGING_FACE):
            entries.sort(key=lambda entry: layouts.step_in(entry.name) or 0, reverse=True)
        self._inspected = {e: self._inspected[e] for e in entries if e in self._inspected}
        return entries

    def inspect(self, entry: Entry) -> Contents:
        """Reads a complete checkpoint only once, until it changes or `forget` is called."""
        found = self._inspected.get(entry) or contents.inspect(self.path / entry.name, self.layout)
        if found.flaw is not Flaw.INCOMPLETE:
            self._inspected[entry] = found
        return found

    def forget(self) -> None:
        self._inspected.clear()

    def pointed_at(self) -> str | None:
        return layouts.pointed_at(self.path, self.layout)

    def point_at(self, name: str | None) -> None:
        """Makes the pointer name that checkpoint. For None, the pointer is set aside."""
        pointer = self.layout.pointer
        if pointer is None or name == self.pointed_at():
            return
        if self.layout.framework is Framework.MEGATRON:
            self.set_aside(layouts.MEGATRON_TRAIN_STATE)
        if name is None:
            self.set_aside(pointer)
        else:
            files.replace(self.path / pointer, layouts.pointer_text(name, self.layout))

    def set_aside(self, name: str) -> None:
        path = self.path / name
        with contextlib.suppress(FileNotFoundError):
            path.rename(f"{path}.{secrets.token_hex(3)}{_SET_ASIDE}")

    def _entry(self, path: Path) -> Entry:
        times = {file: file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}
        changed_at = max(times.values(), default=path.stat().st_mtime_ns)
        of_tensors = (at for file, at in times.items() if file.suffix in contents.TENSOR_SUFFIXES)
        name = str(path.relative_to(self.path))
        saved_at = max(of_tensors, default=changed_at)
        return Entry(name, saved_at, changed_at, is_pointer=name == self.layout.pointer)
