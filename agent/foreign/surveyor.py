"""Finds the newest whole checkpoint that this run has made, in another trainer's folder.

A claim tells the run's own from what was there before, such as a base model. It has copies beside
the folder, where `rm -rf` of that does not reach it, in the folder, which may be all that outlives
a container, and in the state directory.
"""

import contextlib
import hashlib
import json
import os
import secrets
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from elasticd.agent import files
from elasticd.agent.core.record import Resume
from elasticd.agent.core.scout import Purpose, Survey
from elasticd.agent.foreign import layouts
from elasticd.agent.foreign.layouts import Contents
from elasticd.agent.spec import Resumption

_BUSY_S = 10.0  # for an earlier survey to end


@dataclass(frozen=True)
class Claim:
    directory: str
    found: dict[str, int]  # what was there at first, with its time
    pointed_at: str | None  # at first
    arguments: str  # their digest
    made: Resume | None = None  # the newest of its own that was ever seen
    is_finished: bool = False
    serial: int = 0
    format: Literal[1] = 1


_CLAIM = TypeAdapter(Claim)


class Surveyor:
    def __init__(self, rules: Resumption, args: Sequence[str], state_dir: Path | None) -> None:
        self._directory, self._layout, self._fresh = rules.directory, rules.layout, rules.fresh
        self._arguments = hashlib.sha256(json.dumps(args).encode()).hexdigest()[:16]
        self._inside = rules.directory / ".elasticd.json"
        self._outside = [rules.directory.with_name(f".{rules.directory.name}.elasticd.json")]
        self._outside += [state_dir / "claim.json"] if state_dir else []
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
        times, stored, remarks = self._list(), self._read_claim(), []
        claim, is_start = stored, purpose in ("launch", "preview")
        if is_start and claim and claim.is_finished:
            claim = None if self._fresh or claim.arguments != self._arguments else claim
        if claim is None:
            pointed_at = layouts.pointed_at(self._directory, self._layout)
            claim = Claim(str(self._directory), times, pointed_at, self._arguments)
            if older := sorted(times.keys() - {self._layout.pointer}):
                remarks.append(
                    f"{older[-1]} was there before this run: the arguments stay as given"
                )
        own = {name: at for name, at in times.items() if claim.found.get(name) != at}
        newest, spoilt = self._choose(own, claim, trusts_known=purpose == "watch")
        if is_start and claim.made and not (newest or self._fresh or claim.is_finished):
            gone = f"is damaged ({min(spoilt.values())})" if spoilt else "has vanished"
            return Survey(
                refusal=f"this run saved {claim.made.path}, which {gone}, and no other of its "
                "checkpoints is left: put one back, or start from zero with --fresh"
            )
        if purpose == "launch":
            self._tidy(newest, spoilt, claim, self._layout.pointer in own)
            remarks += [f"set aside the half-written {name}: {why}" for name, why in spoilt.items()]
            claim = replace(claim, made=newest, is_finished=False)
        is_finished = claim.is_finished or purpose == "succeeded"
        claim = replace(claim, made=newest or claim.made, is_finished=is_finished)
        if claim != stored and purpose != "preview":
            self._write_claim(replace(claim, serial=1 + (stored.serial if stored else 0)))
        return Survey(newest, tuple(remarks[:8]))

    def _list(self) -> dict[str, int]:
        """A folder's time is that of its newest file."""
        directory, layout, times = self._directory, self._layout, {}
        with contextlib.suppress(FileNotFoundError):
            os.listdir(directory)  # `glob` would take a folder that cannot be read for an empty one
        paths = [path for pattern in layout.patterns for path in directory.glob(pattern)]
        if layout.pointer:
            named = layouts.pointed_at(directory, layout)
            paths += [directory / name for name in (layout.pointer, named) if name]
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # the trainer is removing it
                if not (path.is_symlink() or path.suffix == ".incomplete" or path == self._inside):
                    inner = [file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()]
                    name = str(path.relative_to(directory))
                    times[name] = max(inner, default=path.stat().st_mtime_ns)
        return times

    def _choose(
        self, own: dict[str, int], claim: Claim, trusts_known: bool
    ) -> tuple[Resume | None, dict[str, str]]:
        """Returns the newest whole one, and what is wrong with each that is newer."""
        layout, spoilt = self._layout, dict[str, str]()
        names = sorted(own.keys() - {layout.pointer}, key=own.__getitem__, reverse=True)
        if layout.counts_steps:  # an evaluation may have written into an old one
            names.sort(key=lambda name: layouts.step_in(name) or 0, reverse=True)
        if layout.pointer:
            named = layouts.pointed_at(self._directory, layout) if layout.pointer in own else None
            if named not in names:
                named = Path(claim.made.path).name if claim.made else None
            if named in names:
                names = names[names.index(named) :]
            elif claim.made is None:
                names = []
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

    def _tidy(
        self, newest: Resume | None, spoilt: dict[str, str], claim: Claim, moved_pointer: bool
    ) -> None:
        """A script that finds its checkpoint by itself must not find a half-written one."""
        layout = self._layout
        for name in spoilt:
            _set_aside(self._directory / name)
        wanted = Path(newest.path).name if newest else claim.pointed_at
        is_astray = layouts.pointed_at(self._directory, layout) != wanted
        if layout.pointer and is_astray and (newest or moved_pointer):
            pointer, step = self._directory / layout.pointer, layouts.step_in(wanted or "")
            if wanted is None:
                _set_aside(pointer)
            else:
                files.replace(
                    pointer, str(step) if layout.points_by_step and step is not None else wanted
                )

    def _read_claim(self) -> Claim | None:
        claims = []
        for place in (*self._outside, self._inside):
            try:
                claims.append(_CLAIM.validate_python(json.loads(place.read_bytes())))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (ValueError, RecursionError):
                raise OSError(f"{place} is damaged, or from a later release: delete it") from None
        ours = [claim for claim in claims if claim.directory == str(self._directory)]
        return max(ours, key=lambda claim: claim.serial, default=None)

    def _write_claim(self, claim: Claim) -> None:
        """One place is enough. An empty folder stays so: some trainers refuse any other."""
        errors, has_contents = [], bool(claim.found or claim.made) and self._directory.is_dir()
        places = [*self._outside, *[self._inside] * has_contents]
        for place in places:
            try:
                place.parent.mkdir(parents=True, exist_ok=True)
                files.replace(place, json.dumps(asdict(claim)))
            except OSError as error:
                errors.append(error)
        if len(errors) == len(places):
            raise errors[0]


def _set_aside(path: Path) -> None:
    path.rename(f"{path}.{secrets.token_hex(3)}.incomplete")
