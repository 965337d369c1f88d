"""When a failure may be the warm start's own doing, and the job deserves a cold try for free."""

from dataclasses import dataclass, replace

from elasticd.agent.core.messages import Failure

MAX_DOUBTS = 2
PRELOAD_MISMATCH = "a preloaded import"  # a signature: see the same name in `guest/wire.py`
_REMEMBERED = 16


@dataclass(frozen=True)
class Warmth:
    cold_failures: tuple[str, ...] = ()  # signatures: these happen without a fork too
    doubts: int = 0  # warm starts in a row that failed in a way of their own
    retry_cold: bool = False

    @property
    def cold_reason(self) -> str | None:
        if self.doubts >= MAX_DOUBTS:
            return f"{self.doubts} warm starts in a row failed before their first step"
        return "the warm start failed before its first step" if self.retry_cold else None


def after_failure(warmth: Warmth, failure: Failure, warm: bool, under_way: bool) -> Warmth:
    """The failure is free if the result has `retry_cold`."""
    if not warm:
        seen = (*warmth.cold_failures[-_REMEMBERED:], failure.signature)
        return replace(warmth, cold_failures=seen, retry_cold=False)
    if failure.signature == PRELOAD_MISMATCH:  # the cold start teaches the template about it
        return replace(warmth, doubts=warmth.doubts + 1, retry_cold=True)
    if under_way:
        return replace(warmth, doubts=0)
    if failure.signature and failure.signature not in warmth.cold_failures:
        return replace(warmth, doubts=warmth.doubts + 1, retry_cold=True)
    return warmth
