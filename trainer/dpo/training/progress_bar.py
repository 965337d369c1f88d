"""Shows progress: as a bar on a terminal, and otherwise as an occasional line."""

import contextlib
import sys
import time
from collections import deque
from datetime import timedelta
from typing import NamedTuple

from rich import progress

_LOG_INTERVAL_S = 30.0
_RECENT_UPDATES = 50


class _Totals(NamedTuple):
    seconds: float
    done: int
    tokens: int


class ProgressBar(contextlib.ExitStack):
    """Counts steps or pairs up to `total`. Without a terminal, prints every `log_every`-th."""

    def __init__(self, name: str, done: int, total: int, log_every: int | None = None) -> None:
        super().__init__()
        self._name = name
        self._total = total
        self._log_every = log_every
        self._last_logged_at = time.monotonic()
        self._history = deque([_Totals(self._last_logged_at, done, 0)], maxlen=_RECENT_UPDATES)
        self._bar = None
        if sys.stdout.isatty():
            bar = progress.Progress(
                progress.TextColumn(name),
                progress.BarColumn(20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
                refresh_per_second=2,
            )
            self._bar = self.enter_context(bar)
            self._task = bar.add_task("", total=total, completed=done)

    def advance(self, done: int, tokens: int = 0) -> float:
        """Returns the recent rate in tokens per second."""
        self._history.append(_Totals(time.monotonic(), done, self._history[-1].tokens + tokens))
        recent = self._recent_change()
        return recent.tokens / recent.seconds

    def show(self, *details: str) -> None:
        recent = self._recent_change()
        now, done, _ = self._history[-1]
        seconds_left = (self._total - done) * recent.seconds / max(1, recent.done)
        speed = [f"{recent.tokens / recent.seconds:,.0f} tokens/s"] if recent.tokens else []
        text = ", ".join([*details, *speed, f"{timedelta(seconds=round(seconds_left))} left"])
        is_due = self._log_every and (done == 1 or done % self._log_every == 0)
        if self._bar:
            self._bar.update(self._task, completed=done, description=text)
        elif is_due or done == self._total or now > self._last_logged_at + _LOG_INTERVAL_S:
            self._last_logged_at = now
            print(f"{self._name} {done}/{self._total}: {text}", flush=True)

    def _recent_change(self) -> _Totals:
        first, last = self._history[0], self._history[-1]
        seconds = max(last.seconds - first.seconds, 1e-9)
        return _Totals(seconds, last.done - first.done, last.tokens - first.tokens)
