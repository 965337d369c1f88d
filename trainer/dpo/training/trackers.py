"""Logs to TensorBoard and Weights & Biases, as one run across all restarts of the job.

A tracker that fails at the start of a new run ends it, because the cause is usually a mistake, such
as a missing API key. Later it only causes warnings: `metrics.jsonl` has the same values.
"""

import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.errors import InputError, RunError, import_optional
from elasticd.trainer.dpo.training import wandb_process

MAX_PENDING_ENTRIES = 100_000  # beyond this, the oldest are dropped
START_TIMEOUT_S = 30.0
FINISH_TIMEOUT_S = 30.0
_FINISH_BEFORE_RESTART_TIMEOUT_S = 1.0
_LOG_TIMEOUT_S = 0.25
_FIRST_RETRY_S = 15.0
_MAX_RETRY_S = 600.0


class MetricsTracker(Protocol):
    """All methods but `abort` may block or raise. `start` is called again after an error."""

    name: str
    fix: str  # for an error at the start of a new run

    def start(self, steps_done: int) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


class TensorBoardTracker:
    name = "TensorBoard"
    fix = "fix that, or remove --tensorboard_log"

    def __init__(self, config: DPOConfig) -> None:
        self._module = import_optional(
            "torch.utils.tensorboard", "tensorboard", "--tensorboard_log"
        )
        self._log_dir = config.out_dir / "tensorboard"

    def start(self, steps_done: int) -> None:
        # With purge_step, a step that is repeated after a restart replaces its first attempt.
        self._writer = self._module.SummaryWriter(self._log_dir, purge_step=steps_done + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # otherwise a kill would leave a gap in the charts

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Does nothing, because the writer's thread does not keep the process from exiting."""


class WandBTracker:
    """Runs wandb in a process that can be killed, because wandb waits for its server at exit."""

    name = "W&B"
    fix = "check WANDB_API_KEY or `wandb login`, or set WANDB_MODE=offline, which needs no account"

    def __init__(self, config: DPOConfig) -> None:
        # Without the package, the name may refer to the directory of an earlier run's logs.
        if not ((spec := importlib.util.find_spec("wandb")) and spec.origin):
            raise InputError("--wandb_log needs wandb: pip install 'elasticd[wandb]'")
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, steps_done: int) -> None:
        config = self._config
        id_path = config.out_dir / "wandb-id"
        if not id_path.exists():
            with files.atomic_write(id_path) as file:
                file.write(secrets.token_hex(8).encode())
        init_arguments = {
            "id": id_path.read_text(),
            "project": config.wandb_project,
            "name": config.wandb_run_name or config.out_dir.resolve().name,
            "dir": str(config.out_dir),
            "config": config.model_dump(mode="json"),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-m", wandb_process.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._call(init_arguments)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._call({"step": step, **values})

    def close(self) -> None:
        self._call(None)

    def abort(self) -> None:
        if self._process:
            self._process.kill()

    def _call(self, request: object) -> None:
        process = self._process
        assert process and process.stdin and process.stdout
        reply = b""
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            reply = process.stdout.readline()
        error = json.loads(reply) if reply else "its process has ended"
        if error or request is None:
            with process:  # closes the pipes, and waits for the exit
                pass
        if error:
            raise RuntimeError(error)


class BackgroundTracker:
    """Calls a tracker from a thread, and keeps its entries while it is starting or failing."""

    def __init__(self, tracker: MetricsTracker) -> None:
        self._tracker = tracker
        self._entries: deque[tuple[int, dict[str, float]]] = deque(maxlen=MAX_PENDING_ENTRIES)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._is_started = False
        self._is_aborted = False
        self._is_awaited = False  # a new run is waiting for the first start
        self._start_problem: str | None = None
        self._last_step = 0  # that the tracker has received

    @contextlib.contextmanager
    def running(self, steps_done: int) -> Iterator[None]:
        self._last_step = steps_done
        self._is_awaited = steps_done == 0
        thread = threading.Thread(target=self._run, name="tracker", daemon=True)
        thread.start()
        is_end_of_run = False
        try:
            self._wait_for_first_start()
            yield
            is_end_of_run = True
        except (InputError, RunError):
            is_end_of_run = True
            raise
        finally:
            with self._changed:
                self._closing.set()
                self._changed.notify_all()
            thread.join(FINISH_TIMEOUT_S if is_end_of_run else _FINISH_BEFORE_RESTART_TIMEOUT_S)
            if is_end_of_run and thread.is_alive():
                self._warn(f"has not finished in {FINISH_TIMEOUT_S:.0f} s")
            self._is_aborted = True
            self._tracker.abort()

    def log(self, step: int, values: dict[str, float]) -> None:
        """Waits briefly for a tracker that keeps up, so that a kill leaves no gap in the charts."""
        with self._changed:
            keeps_up = self._is_started and not self._entries
            self._entries.append((step, values))
            self._changed.notify_all()
            if keeps_up:
                self._changed.wait_for(lambda: not self._entries, _LOG_TIMEOUT_S)

    def _wait_for_first_start(self) -> None:
        with self._changed:
            has_answered = self._changed.wait_for(lambda: not self._is_awaited, START_TIMEOUT_S)
            self._is_awaited = False
        if problem := self._start_problem:
            raise InputError(f"cannot start {self._tracker.name} ({problem}): {self._tracker.fix}")
        if not has_answered:
            self._warn(f"has not started in {START_TIMEOUT_S:.0f} s")

    def _report_first_start(self, problem: str | None) -> bool:
        """Returns whether the run was waiting for this result."""
        with self._changed:
            if not self._is_awaited:
                return False
            self._is_awaited, self._start_problem = False, problem
            self._changed.notify_all()
            return True

    def _run(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            try:
                self._tracker.start(self._last_step)
                self._is_started = True
                self._report_first_start(None)
                self._deliver_entries()
                self._tracker.close()
                return
            except Exception as error:
                self._is_started = False
                problem = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            if self._report_first_start(problem) or self._is_aborted:
                return
            self._warn(f"has failed ({problem})")  # each time, so that a long outage is noticed
            if self._closing.wait(retry_s):
                return
            retry_s = min(2 * retry_s, _MAX_RETRY_S)

    def _deliver_entries(self) -> None:
        """Returns once the tracker is closing and has received every entry."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._entries or self._closing.is_set())
                if not self._entries:
                    return
                step, values = entry = self._entries[0]
            self._tracker.log(step, values)
            self._last_step = step
            with self._changed:
                if self._entries[0] is entry:  # it has not been dropped in the meantime
                    self._entries.popleft()
                self._changed.notify_all()

    def _warn(self, problem: str) -> None:
        message = (
            f"warning: {self._tracker.name} {problem}, so its charts may lack steps. Training is "
            "not affected, and metrics.jsonl has all values"
        )
        print(message, file=sys.stderr, flush=True)


def build_trackers(config: DPOConfig) -> list[BackgroundTracker]:
    trackers: list[MetricsTracker] = []
    if config.tensorboard_log:
        trackers.append(TensorBoardTracker(config))
    if config.wandb_log:
        trackers.append(WandBTracker(config))
    return [BackgroundTracker(tracker) for tracker in trackers]
