"""Decides where output goes: our own log folder, and wherever torchrun's flags send it.

STATE_DIR/logs/generation-3/rank-0/stdout.log        always
LOG_DIR/RUN_ID_xxxxxxxx/attempt_2/0/stdout.log       with --log-dir, as under torchrun
"""

import contextlib
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from string import Template

from elasticd.agent.files import make_private_folder
from elasticd.agent.spec import JobSpec, Stream
from elasticd.agent.workers.capped_file import CappedFile
from elasticd.agent.workers.console import Console
from elasticd.agent.workers.environment import Place
from elasticd.agent.workers.output import Route

KEPT_GENERATIONS = 20
STACKS = "stacks.json"
STREAMS = (Stream.STDOUT, Stream.STDERR)
_NAMES = {Stream.STDOUT: "stdout.log", Stream.STDERR: "stderr.log"}
_HELPER_LOG_BYTES = 1 << 20
_TEE_PREFIX = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class Consoles:
    stdout: Console
    stderr: Console

    def of(self, stream: Stream) -> Console:
        return self.stdout if stream is Stream.STDOUT else self.stderr


class Logs:
    def __init__(self, spec: JobSpec, root: Path, consoles: Consoles) -> None:
        self._spec = spec
        self.root = root
        self._consoles = consoles
        log_dir = spec.logs.log_dir
        self._discard = log_dir == Path(os.devnull)
        self._torchrun_root = None
        if log_dir and not self._discard:
            run = spec.cluster.job_id.replace("/", "_")
            self._torchrun_root = log_dir / f"{run}_{secrets.token_hex(4)}"

    def error_file(self, place: Place) -> Path | None:
        if self._discard:
            return None
        return (self._torchrun_folder(place) or self.folder(place)) / "error.json"

    def prepare(self, places: list[Place]) -> None:
        """Makes a generation's folders and removes the oldest. Blocks."""
        for place in places:
            if error_file := self.error_file(place):
                with contextlib.suppress(OSError):  # the log files will say what is wrong
                    make_private_folder(error_file.parent)
        for folder in self.root.glob("generation-*"):
            number = folder.name.partition("-")[2]
            if number.isdigit() and int(number) <= places[0].generation - KEPT_GENERATIONS:
                shutil.rmtree(folder, ignore_errors=True)

    def pipe_folder(self, place: Place) -> Path | None:
        """The generation's folder, if it can hold a named pipe: torch fails where not. Blocks."""
        folder = self.folder(place).parent
        try:
            make_private_folder(folder)
            os.mkfifo(folder / "trial.pipe")
            (folder / "trial.pipe").unlink()
        except OSError:
            return None
        return folder

    def worker_routes(self, places: list[Place]) -> list[list[Route]]:
        folder = (self._torchrun_folder(places[0]) or self.folder(places[0])).parent
        filtered = {
            s: self._file(folder / f"filtered_{_NAMES[s]}") for s in self._spec.logs.filters
        }
        return [[self._route(place, s, filtered.get(s)) for s in STREAMS] for place in places]

    def helper_routes(self, name: str, like_a_worker: bool = False) -> list[Route]:
        file = CappedFile(self.root / f"{name}.log", _HELPER_LOG_BYTES)
        return [
            Route([file], terminal_fd=self._terminal_fd(0, stream) if like_a_worker else None)
            for stream in STREAMS
        ]

    def _route(self, place: Place, stream: Stream, filtered: CappedFile | None) -> Route:
        logs = self._spec.logs
        tee = stream in logs.tee.get(place.local_rank, Stream.NONE)
        redirected = self._is_redirected(place.local_rank, stream)
        files = [self._file(self.folder(place) / _NAMES[stream])]
        if redirected and (folder := self._torchrun_folder(place)):
            files.append(self._file(folder / _NAMES[stream]))
        hidden = logs.console_ranks is not None and place.local_rank not in logs.console_ranks
        if hidden or (redirected and not tee):
            return Route(files)
        show = self._consoles.of(stream).relay
        if not redirected:
            return Route(files, show, terminal_fd=self._terminal_fd(place.local_rank, stream))
        prefix = Template(logs.prefix_template or _TEE_PREFIX).safe_substitute(
            role_name=self._spec.role, rank=place.rank, local_rank=place.local_rank
        )
        needles = [os.fsencode(needle) for needle in logs.filters.get(stream, ())]
        return Route(files, show, os.fsencode(prefix), filtered, needles)

    def _is_redirected(self, local_rank: int, stream: Stream) -> bool:
        logs = self._spec.logs
        chosen = logs.redirects.get(local_rank, Stream.NONE) | logs.tee.get(local_rank, Stream.NONE)
        return stream in chosen and not self._discard

    def _terminal_fd(self, local_rank: int, stream: Stream) -> int | None:
        fd = self._consoles.of(stream).fd
        return fd if os.isatty(fd) and not self._is_redirected(local_rank, stream) else None

    def _file(self, path: Path) -> CappedFile:
        return CappedFile(path, self._spec.logs.max_bytes)

    def folder(self, place: Place) -> Path:
        return self.root / f"generation-{place.generation}" / f"rank-{place.rank}"

    def _torchrun_folder(self, place: Place) -> Path | None:
        root = self._torchrun_root
        return root and root / f"attempt_{place.restarts}" / str(place.local_rank)
