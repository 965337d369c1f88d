"""What a run says and leaves in its folder, beside the checkpoints. Rank 0 alone does."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.errors import InputError, writing
from elasticd.trainer.dpo.progress import Progress
from elasticd.trainer.dpo.trackers import trackers_for

_LINE_EVERY = 10
_BLOCK_BYTES = 1 << 16


class Report(contextlib.ExitStack):
    def __init__(self, config: Config, is_writer: bool) -> None:
        super().__init__()
        self._out_dir = out_dir = config.out_dir
        self._max_iters = config.max_iters
        self._is_writer = is_writer
        self._trackers = trackers_for(config) if is_writer else []
        self._progress: Progress | None = None
        self._origin: dict[str, int] = {}
        try:
            out_dir.mkdir(parents=True, exist_ok=True)
            if is_writer:
                for name in ("metrics.jsonl", "eval.jsonl"):
                    _drop_torn_line(out_dir / name)
                (out_dir / "metrics.jsonl").touch()
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"cannot write in {out_dir} ({cause}): choose another --out_dir"
            ) from None
        if config.t_memmap is not None:
            self.say("warning: --t_memmap has no effect")

    def say(self, text: str) -> None:
        if self._is_writer:
            print(text, flush=True)

    @contextlib.contextmanager
    def counting(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        if not self._is_writer:
            yield lambda done: None
            return
        with Progress(name, 0, total) as progress:

            def tell(done: int) -> None:
                progress.advance(done)
                progress.show()

            yield tell

    def begin(self, done: int, origin: dict[str, int]) -> None:
        self._origin = origin
        if done:
            self.say(f"resuming from step {done}")
        for tracker in self._trackers:
            tracker.begin(done)
            self.callback(tracker.close)
        if self._is_writer:
            self._progress = self.enter_context(
                Progress("step", done, self._max_iters, _LINE_EVERY)
            )

    def step(self, step: int, metrics: dict[str, float], samples: list[int], tokens: int) -> None:
        if self._progress:
            metrics = metrics | {"tokens_per_second": self._progress.advance(step, tokens)}
            self._record("metrics.jsonl", step, metrics, "", sample_ids=samples)
            self._progress.show(_headline(metrics))

    def evaluation(self, step: int, metrics: dict[str, float]) -> None:
        if self._is_writer:
            self._record("eval.jsonl", step, metrics, "eval_")
            self.say(f"held-out pairs at step {step}: {_headline(metrics)}")

    def _record(
        self, name: str, step: int, metrics: dict[str, float], prefix: str, **more: Any
    ) -> None:
        with writing(self._out_dir / name), (self._out_dir / name).open("a") as file:
            file.write(json.dumps({"step": step, **metrics, **more, **self._origin}) + "\n")
        for tracker in self._trackers:
            tracker.log(
                step, {prefix + key: value for key, value in metrics.items()} | self._origin
            )


def _headline(metrics: dict[str, float]) -> str:
    accuracy, margin = metrics["rewards/accuracies"], metrics["rewards/margins"]
    return f"loss {metrics['loss']:.4f}, accuracy {accuracy:.2f}, margin {margin:.3f}"


def _drop_torn_line(path: Path) -> None:
    """A kill or a full disk can cut the last line short."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            last = file.read(end - start).rfind(b"\n")
            end = start + last + 1
            if last >= 0:
                break
        file.truncate(end)
