"""A run's console output, `metrics.jsonl` and `eval.jsonl`, and the calls to its trackers."""

import contextlib
import errno
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.data.dataset import PairDataset
from elasticd.trainer.dpo.data.tokenization import Tokenizer
from elasticd.trainer.dpo.errors import InputError, explain_write_errors
from elasticd.trainer.dpo.training.progress_bar import ProgressBar
from elasticd.trainer.dpo.training.trackers import build_trackers

_LOG_EVERY_STEPS = 10
_BLOCK_BYTES = 1 << 16
_EXAMPLE_CHARS = 150  # from each end of a text
_RETRY_DELAYS_S = (0.1, 0.4, 1.5, 4.0, 10.0)


class MetricsLogger(contextlib.ExitStack):
    """Every rank has one, but only the writer, rank 0, prints and writes."""

    def __init__(self, config: DPOConfig, is_writer: bool) -> None:
        super().__init__()
        self._out_dir = out_dir = config.out_dir
        self._is_writer = is_writer
        self._trackers = build_trackers(config) if is_writer else []
        self._progress_bar: ProgressBar | None = None
        self._common_fields: dict[str, int] = {}
        try:
            out_dir.mkdir(parents=True, exist_ok=True)
            if not os.access(out_dir, os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only")
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"cannot write in {out_dir} ({cause}): choose another --out_dir"
            ) from None
        if config.t_memmap is not None:
            self.log("warning: --t_memmap has no effect")

    def log(self, text: str) -> None:
        if self._is_writer:
            encoding = sys.stdout.encoding or "utf-8"  # may lack characters that the data has
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def log_example(self, pairs: PairDataset, tokenizer: Tokenizer) -> None:
        """Prints the first pair, decoded from the tokens that the model will receive."""
        self.log(f"{pairs.describe_samples([0])}:")
        for name, tokens in zip(("prompt", "chosen", "rejected"), pairs[0].segments, strict=True):
            text = tokenizer.decode(tokens[:, 0].tolist())
            if len(text) > 2 * _EXAMPLE_CHARS:
                text = f"{text[:_EXAMPLE_CHARS]} [...] {text[-_EXAMPLE_CHARS:]}"
            self.log(f"  {name}: {text!r}")

    @contextlib.contextmanager
    def track_progress(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """Shows a progress bar, and yields the function that updates it."""
        if not self._is_writer:
            yield lambda done: None
            return
        with ProgressBar(name, 0, total) as progress:

            def on_progress(done: int) -> None:
                progress.advance(done)
                progress.show()

            yield on_progress

    def start(self, done: int, total: int, common_fields: dict[str, int]) -> None:
        """Starts writing. The Checkpointer must have checked that no other job uses `out_dir`."""
        self._common_fields = common_fields
        if done:
            self.log(f"resuming from step {done}")
        for tracker in self._trackers:
            self.enter_context(tracker.running(done))
        if self._is_writer:
            for name in ("metrics.jsonl", "eval.jsonl"):
                with explain_write_errors(self._out_dir / name):
                    _truncate_partial_line(self._out_dir / name)
            bar = ProgressBar("step", done, total, _LOG_EVERY_STEPS)
            self._progress_bar = self.enter_context(bar)

    def log_step(
        self, step: int, metrics: dict[str, float], samples: list[int], tokens: int
    ) -> None:
        if self._progress_bar:
            metrics = metrics | {"tokens_per_second": self._progress_bar.advance(step, tokens)}
            self._write_metrics("metrics.jsonl", step, metrics, "", sample_ids=samples)
            self._progress_bar.show(_format_metrics(metrics))

    def log_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        if self._is_writer:
            self._write_metrics("eval.jsonl", step, metrics, "eval_")
            self.log(f"held-out pairs at step {step}: {_format_metrics(metrics)}")

    def _write_metrics(
        self, name: str, step: int, metrics: dict[str, float], prefix: str, **extra_fields: Any
    ) -> None:
        line = json.dumps({"step": step, **metrics, **extra_fields, **self._common_fields})
        _append_with_retry(self._out_dir / name, line + "\n")
        prefixed = {prefix + key: value for key, value in metrics.items()}
        for tracker in self._trackers:
            tracker.log(step, prefixed | self._common_fields)


def _format_metrics(metrics: dict[str, float]) -> str:
    accuracy, margin = metrics["rewards/accuracies"], metrics["rewards/margins"]
    return f"loss {metrics['loss']:.4f}, accuracy {accuracy:.2f}, margin {margin:.3f}"


def _append_with_retry(path: Path, line: str) -> None:
    """Retries after an error, because shared storage can fail briefly."""
    with explain_write_errors(path):
        for failures, delay_s in enumerate((*_RETRY_DELAYS_S, None)):
            try:
                if failures:
                    _truncate_partial_line(path)
                with path.open("a") as file:
                    file.write(line)
                return
            except OSError:
                if delay_s is None:
                    raise
                time.sleep(delay_s)


def _truncate_partial_line(path: Path) -> None:
    """Removes an incomplete last line, which a kill or a full disk can leave."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            last = file.read(end - start).rfind(b"\n")
            end = start + last + 1
            if last >= 0:
                break
        file.truncate(end)
