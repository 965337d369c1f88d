"""A bar on a terminal, and a plain line now and then in a log."""

import contextlib
import sys
import time
from collections import deque
from datetime import timedelta

from rich import progress as bars

_LOG_INTERVAL_S = 30.0


class ProgressBar(contextlib.ExitStack):
    def __init__(self, name: str, done: int, total: int, line_every: int | None = None) -> None:
        super().__init__()
        self._name, self._total, self._log_every = name, total, line_every
        self._last_logged_at = time.monotonic()
        self._samples = deque(
            [(self._last_logged_at, done, 0)], maxlen=50
        )  # time, units and tokens so far
        self._bar = None
        if sys.stdout.isatty():
            columns = (bars.TextColumn(name), bars.BarColumn(20), bars.MofNCompleteColumn())
            words = bars.TextColumn("{task.description}", markup=False)
            self._bar = self.enter_context(bars.Progress(*columns, words, refresh_per_second=2))
            self._task = self._bar.add_task("", total=total, completed=done)

    def advance(self, done: int, tokens: int = 0) -> float:
        """Returns the tokens a second of late."""
        self._samples.append((time.monotonic(), done, self._samples[-1][2] + tokens))
        return self._recent_deltas()[2] / self._recent_deltas()[0]

    def show(self, *words: str) -> None:
        (seconds, units, tokens), (now, done, _) = self._recent_deltas(), self._samples[-1]
        left = timedelta(seconds=round((self._total - done) * seconds / max(1, units)))
        speed = [f"{tokens / seconds:,.0f} tokens/s"] if tokens else []
        text = ", ".join([*words, *speed, f"{left} left"])
        is_turn = self._log_every and (done == 1 or done % self._log_every == 0)
        if self._bar:
            self._bar.update(self._task, completed=done, description=text)
        elif is_turn or done == self._total or now > self._last_logged_at + _LOG_INTERVAL_S:
            self._last_logged_at = now
            print(f"{self._name} {done}/{self._total}: {text}", flush=True)

    def _recent_deltas(self) -> tuple[float, float, float]:
        seconds, units, tokens = (
            b - a for a, b in zip(self._samples[0], self._samples[-1], strict=True)
        )
        return max(seconds, 1e-9), units, tokens
