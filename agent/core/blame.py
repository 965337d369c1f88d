"""Finds the root cause among the workers that failed.

When one rank dies, its peers fail too, with a lost connection, and often exit before it does.
So the culprit is the earliest failure that is not about a lost connection.
"""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from elasticd.agent.core.events import WorkerExited, WorkerGaveUp, WorkerLogged, WorkerRaised
from elasticd.agent.core.messages import Failure

_LOST_PEER = re.compile(
    r"Connection closed by (remote )?peer|gloo/transport|DistNetworkError"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|collective operation timeout|watchdog got stuck|dump signal"
    r"|Got completion .*with (error|status)"
    # Any socket or pipe can break, such as a data loader's. Only those between ranks count.
    r"|(NCCL WARN|\[c10d\]|Dist\w*Error: |Last error:\n).*(Connection reset by peer|Broken pipe)"
)
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


@dataclass(frozen=True)
class Worker:
    rank: int
    pid: int | None = None
    raised: WorkerRaised | None = None
    logged: WorkerLogged | None = None
    gave_up: WorkerGaveUp | None = None
    exited: WorkerExited | None = None
    gone: bool = False
    unwind_s: float | None = None  # set once it is in a `restartable` function
    unwound: bool = False
    objection: str | None = None  # why its process cannot be kept


def has_lost_a_peer(text: str) -> bool:
    return bool(_LOST_PEER.search(text))


def failure_of(worker: Worker) -> Failure | None:
    rank, raised, exited = worker.rank, worker.raised, worker.exited
    if exited and exited.code == 0:
        return None
    if (logged := worker.logged) and not (raised and raised.at < logged.at):
        summary = f"rank {rank} logged: {logged.line}"
        return Failure(rank, logged.at, summary, "", "logged", has_lost_a_peer(logged.line))
    at = raised.at if raised else exited.at if exited else None
    if at is None:
        return None
    if worker.gave_up:
        return Failure(rank, at, worker.gave_up.reason, exit_status=worker.gave_up.status)
    if raised and raised.summary:
        lost_peer = has_lost_a_peer(raised.traceback)
        summary = f"rank {rank} raised {raised.summary}"
        return Failure(
            rank, at, summary, raised.traceback, raised.place, lost_peer, is_exception=True
        )
    if exited is None:
        return Failure(rank, at, f"rank {rank} asked to exit with an error, and hung on the way")
    how = _how(exited.code)
    if exited.code in _FROM_OUTSIDE:
        return Failure(rank, at, f"rank {rank} {how}")
    lost_peer = has_lost_a_peer(exited.last_words)
    signature = how if exited.code < 0 else "exit"
    return Failure(rank, at, f"rank {rank} {how}", exited.last_words, signature, lost_peer)


def root_cause(workers: Sequence[Worker], out_of_time: bool) -> Failure | None:
    """Returns None if nothing failed, or while a better answer may still come."""
    failures = [(failure, w) for w in workers if (failure := failure_of(w))]
    if not failures:
        return None
    first, worker = min(failures, key=lambda pair: (pair[0].lost_peer, pair[0].at))
    if not first.lost_peer:
        # Let its exit handlers run: they may be flushing the very log that explains it.
        return first if worker.exited or out_of_time else None
    if not (out_of_time or all(w.exited or (w.raised and w.raised.is_waiting) for w in workers)):
        return None
    left = [w.exited for w in workers if w.exited and w.exited.code == 0]
    if not left:
        return first
    leaver = min(left, key=lambda exited: exited.at)
    summary = left_early(leaver.rank, first)
    return Failure(leaver.rank, min(leaver.at, first.at), summary, signature="left early")


def left_early(rank: int, victim: Failure) -> str:
    return f"rank {rank} exited with status 0 while rank {victim.rank} still needed it"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _how(code: int) -> str:
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
