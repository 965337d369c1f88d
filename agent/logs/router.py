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

from elasticd.agent.files import make_private_dir
from elasticd.agent.logs.console import Console
from elasticd.agent.logs.pump import OutputRoute
from elasticd.agent.logs.rotating_file import RotatingFile
from elasticd.agent.spec import JobSpec, RankInfo, StdStream

KEPT_GENERATIONS = 20
STACKS_FILE = "stacks.json"
STREAMS = (StdStream.STDOUT, StdStream.STDERR)
_LOG_FILE_NAMES = {StdStream.STDOUT: "stdout.log", StdStream.STDERR: "stderr.log"}
_HELPER_LOG_BYTES = 1 << 20
_TEE_PREFIX = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class Consoles:
    stdout: Console
    stderr: Console

    def for_stream(self, stream: StdStream) -> Console:
        return self.stdout if stream is StdStream.STDOUT else self.stderr


class LogRouter:
    def __init__(self, spec: JobSpec, root: Path, consoles: Consoles) -> None:
        self._spec = spec
        self.root = root
        self._consoles = consoles
        log_dir = spec.logs.log_dir
        self._is_discarded = log_dir == Path(os.devnull)
        self._torchrun_root = None
        if log_dir and not self._is_discarded:
            run = spec.rendezvous.job_id.replace("/", "_")
            self._torchrun_root = log_dir / f"{run}_{secrets.token_hex(4)}"

    def error_file(self, place: RankInfo) -> Path | None:
        if self._is_discarded:
            return None
        return (self._torchrun_dir(place) or self.rank_dir(place)) / "error.json"

    def create_dirs(self, places: list[RankInfo]) -> None:
        """Makes a generation's folders and removes the oldest. Blocks."""
        for place in places:
            if error_file := self.error_file(place):
                with contextlib.suppress(OSError):  # the log files will say what is wrong
                    make_private_dir(error_file.parent)
        for folder in self.root.glob("generation-*"):
            number = folder.name.partition("-")[2]
            if number.isdigit() and int(number) <= places[0].generation - KEPT_GENERATIONS:
                shutil.rmtree(folder, ignore_errors=True)

    def create_pipe_dir(self, place: RankInfo) -> Path | None:
        """The generation's folder, if it can hold a named pipe: torch fails where not. Blocks."""
        folder = self.rank_dir(place).parent
        try:
            make_private_dir(folder)
            os.mkfifo(folder / "trial.pipe")
            (folder / "trial.pipe").unlink()
        except OSError:
            return None
        return folder

    def worker_routes(self, places: list[RankInfo]) -> list[list[OutputRoute]]:
        folder = (self._torchrun_dir(places[0]) or self.rank_dir(places[0])).parent
        filtered = {
            s: self._rotating_file(folder / f"filtered_{_LOG_FILE_NAMES[s]}")
            for s in self._spec.logs.filters
        }
        return [
            [self._worker_route(place, s, filtered.get(s)) for s in STREAMS] for place in places
        ]

    def helper_routes(self, name: str, inherit_terminal: bool = False) -> list[OutputRoute]:
        file = RotatingFile(self.root / f"{name}.log", _HELPER_LOG_BYTES)
        return [
            OutputRoute(
                [file], terminal_fd=self._terminal_fd(0, stream) if inherit_terminal else None
            )
            for stream in STREAMS
        ]

    def _worker_route(
        self, place: RankInfo, stream: StdStream, filtered: RotatingFile | None
    ) -> OutputRoute:
        logs = self._spec.logs
        tee = stream in logs.tee.get(place.local_rank, StdStream.NONE)
        redirected = self._is_redirected(place.local_rank, stream)
        files = [self._rotating_file(self.rank_dir(place) / _LOG_FILE_NAMES[stream])]
        if redirected and (folder := self._torchrun_dir(place)):
            files.append(self._rotating_file(folder / _LOG_FILE_NAMES[stream]))
        hidden = logs.console_ranks is not None and place.local_rank not in logs.console_ranks
        if hidden or (redirected and not tee):
            return OutputRoute(files)
        show = self._consoles.for_stream(stream).write_worker_output
        if not redirected:
            return OutputRoute(files, show, terminal_fd=self._terminal_fd(place.local_rank, stream))
        prefix = Template(logs.prefix_template or _TEE_PREFIX).safe_substitute(
            role_name=self._spec.role, rank=place.rank, local_rank=place.local_rank
        )
        needles = [os.fsencode(needle) for needle in logs.filters.get(stream, ())]
        return OutputRoute(files, show, os.fsencode(prefix), filtered, needles)

    def _is_redirected(self, local_rank: int, stream: StdStream) -> bool:
        logs = self._spec.logs
        chosen = logs.redirects.get(local_rank, StdStream.NONE) | logs.tee.get(
            local_rank, StdStream.NONE
        )
        return stream in chosen and not self._is_discarded

    def _terminal_fd(self, local_rank: int, stream: StdStream) -> int | None:
        fd = self._consoles.for_stream(stream).fd
        return fd if os.isatty(fd) and not self._is_redirected(local_rank, stream) else None

    def _rotating_file(self, path: Path) -> RotatingFile:
        return RotatingFile(path, self._spec.logs.max_bytes)

    def rank_dir(self, place: RankInfo) -> Path:
        return self.root / f"generation-{place.generation}" / f"rank-{place.rank}"

    def _torchrun_dir(self, place: RankInfo) -> Path | None:
        root = self._torchrun_root
        return root and root / f"attempt_{place.restarts}" / str(place.local_rank)
