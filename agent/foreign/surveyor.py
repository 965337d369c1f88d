"""Finds the newest whole checkpoint that this run has made, in another trainer's folder.

A claim tells the run's own from what was there before, such as a base model. It lies beside the
folder, where a requeued job finds it from any node, and `rm -rf` of the folder does not reach it.
The state directory has a copy.
"""

import contextlib
import json
import os
import secrets
import threading
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from elasticd.agent.core.record import Resume
from elasticd.agent.core.scout import Purpose, Survey
from elasticd.agent.foreign import layouts
from elasticd.agent.foreign.layouts import Contents, Layout

_BUSY_S = 10.0  # for an earlier survey to end


@dataclass(frozen=True)
class Claim:
    directory: str
    found: dict[str, int]  # what was there at first, with its time
    made: Resume | None = None  # the newest of its own that was ever seen
    is_finished: bool = False
    serial: int = 0
    format: Literal[1] = 1


class Surveyor:
    def __init__(
        self, directory: Path, layout: Layout, state_dir: Path | None, fresh: bool
    ) -> None:
        self._directory = directory
        self._layout = layout
        self._fresh = fresh
        self._places = [directory.with_name(f".{directory.name}.elasticd.json")]
        self._places += [state_dir / "claim.json"] if state_dir else []
        self._known: dict[tuple[str, int], Contents] = {}  # the whole ones, by name and time
        self._busy = threading.Lock()

    def survey(self, purpose: Purpose) -> Survey:
        """Blocks, and raises OSError. Only before a launch does it touch the trainer's files."""
        if not self._busy.acquire(timeout=_BUSY_S):
            raise OSError(f"{self._directory} does not answer")
        try:
            return self._survey(purpose)
        finally:
            self._busy.release()

    def _survey(self, purpose: Purpose) -> Survey:
        times, stored = self._list(), self._read_claim()
        claim = stored or Claim(str(self._directory), times)
        own = {name: at for name, at in times.items() if claim.found.get(name) != at}
        newest, spoilt = self._choose(own, claim, trusts_known=purpose == "watch")
        if claim.made and not newest and purpose in ("launch", "preview"):
            if not (self._fresh or claim.is_finished):
                gone = f"is damaged ({min(spoilt.values())})" if spoilt else "has vanished"
                return Survey(
                    refusal=f"this run saved {claim.made.path}, which {gone}, and no other of its "
                    "checkpoints is left: put one back, or start from zero with --fresh"
                )
            claim, spoilt = Claim(claim.directory, times, serial=claim.serial), {}
        if purpose == "launch":
            self._tidy(newest, spoilt)
        claim = replace(claim, made=newest or claim.made)
        if purpose in ("launch", "succeeded"):
            claim = replace(claim, is_finished=purpose == "succeeded")
        if claim != stored and purpose != "preview":
            self._write_claim(replace(claim, serial=claim.serial + 1))
        set_aside = tuple(f"{name}: {why}" for name, why in spoilt.items() if purpose == "launch")
        return Survey(newest, set_aside[:8])

    def _list(self) -> dict[str, int]:
        """A folder's time is that of its newest file."""
        patterns = (*self._layout.patterns, *filter(None, [self._layout.pointer]))
        times = {}
        for path in (path for pattern in patterns for path in self._directory.glob(pattern)):
            with contextlib.suppress(FileNotFoundError):  # the trainer is removing it
                if not (path.is_symlink() or path.suffix == ".incomplete"):
                    inner = [file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()]
                    name = str(path.relative_to(self._directory))
                    times[name] = max(inner, default=path.stat().st_mtime_ns)
        return times

    def _choose(
        self, own: dict[str, int], claim: Claim, trusts_known: bool
    ) -> tuple[Resume | None, dict[str, str]]:
        """Returns the newest whole one, and what is wrong with each that is newer."""
        layout, spoilt = self._layout, dict[str, str]()
        names = sorted(own.keys() - {layout.pointer}, key=own.__getitem__, reverse=True)
        if layout.pointer:
            committed = [layouts.pointed_at(self._directory, layout)] * (layout.pointer in own)
            committed += [Path(claim.made.path).name] if claim.made else []
            first = next((n for n, name in enumerate(names) if name in committed), len(names))
            names = names[first:]
        for name in names:
            path, key = self._directory / name, (name, own[name])
            contents = self._known.get(key) if trusts_known else None
            contents = contents or layouts.inspect(path, layout)
            if contents.problem is None:
                self._known = {key: contents}
                return Resume(
                    str(path), contents.step, own[name] / 1e9, contents.world_size
                ), spoilt
            spoilt[name] = contents.problem
        return None, spoilt

    def _tidy(self, newest: Resume | None, spoilt: dict[str, str]) -> None:
        """A script that finds its checkpoint by itself must not find a half-written one."""
        layout = self._layout
        for name in spoilt:
            path = self._directory / name
            path.rename(f"{path}.{secrets.token_hex(3)}.incomplete")
        if newest and layout.pointer:
            name = Path(newest.path).name
            if layouts.pointed_at(self._directory, layout) != name:
                text = str(newest.step) if layout.points_by_step else name
                _replace(self._directory / layout.pointer, text)

    def _read_claim(self) -> Claim | None:
        claims = []
        for place in self._places:
            try:
                claims.append(_CLAIM.validate_python(json.loads(place.read_bytes())))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (ValueError, RecursionError):
                raise OSError(f"{place} is damaged, or from a later release: delete it") from None
        ours = [claim for claim in claims if claim.directory == str(self._directory)]
        return max(ours, key=lambda claim: claim.serial, default=None)

    def _write_claim(self, claim: Claim) -> None:
        """One place is enough: the folder's parent may not be ours."""
        errors = []
        for place in self._places:
            try:
                place.parent.mkdir(parents=True, exist_ok=True)
                _replace(place, json.dumps(asdict(claim)))
            except OSError as error:
                errors.append(error)
        if len(errors) == len(self._places):
            raise errors[0]


_CLAIM = TypeAdapter(Claim)


def _replace(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
