"""Finds the root cause among the workers that failed.

When one rank dies, its peers fail too, with a lost connection, and often exit before it does.
So the culprit is the earliest failure that is not about a lost connection.
"""

import re
import signal
from collections.abc import Sequence

from msgspec import Struct

from elasticd.agent.core.events import (
    WorkerExited,
    WorkerGaveUp,
    WorkerLoggedNcclError,
    WorkerRaised,
)
from elasticd.agent.core.messages import WorkerFailure

# From the first failure to the verdict, at the most.
ROOT_CAUSE_TIMEOUT_S = 5.0


_LOST_PEER = re.compile(
    r"Connection closed by (remote )?peer|gloo/transport|DistNetworkError"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|collective operation timeout|watchdog got stuck|dump signal"
    r"|Got completion .*with (error|status)"
    # Any socket or pipe can break, such as a data loader's. Only those between ranks count.
    r"|(NCCL WARN|\[c10d\]|Dist\w*Error: |Last error:\n).*(Connection reset by peer|Broken pipe)"
)
_EXTERNAL_SIGNAL_CODES = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class WorkerStatus(Struct, frozen=True):
    rank: int
    pid: int | None = None
    raised: WorkerRaised | None = None
    logged: WorkerLoggedNcclError | None = None
    gave_up: WorkerGaveUp | None = None
    exited: WorkerExited | None = None
    is_gone: bool = False
    interrupt_timeout_s: float | None = None  # set once it is in a `restartable` function
    is_interrupted: bool = False
    not_reusable_reason: str | None = None  # why its process cannot be kept


def is_lost_peer_error(text: str) -> bool:
    return bool(_LOST_PEER.search(text))


def worker_failure(worker: WorkerStatus) -> WorkerFailure | None:
    rank, raised, exited = worker.rank, worker.raised, worker.exited
    if exited and exited.code == 0:
        return None
    if (logged := worker.logged) and not (raised and raised.at < logged.at):
        summary = f"rank {rank} logged: {logged.line}"
        return WorkerFailure(
            rank, logged.at, summary, "", "logged", is_lost_peer_error(logged.line)
        )
    at = raised.at if raised else exited.at if exited else None
    if at is None:
        return None
    if worker.gave_up:
        return WorkerFailure(rank, at, worker.gave_up.reason, exit_status=worker.gave_up.status)
    if raised and raised.summary:
        lost_peer = is_lost_peer_error(raised.traceback)
        summary = f"rank {rank} raised {raised.summary}"
        return WorkerFailure(
            rank, at, summary, raised.traceback, raised.location, lost_peer, is_exception=True
        )
    if exited is None:
        return WorkerFailure(
            rank, at, f"rank {rank} asked to exit with an error, and hung on the way"
        )
    how = _describe_exit(exited.code)
    if exited.code in _EXTERNAL_SIGNAL_CODES:
        return WorkerFailure(rank, at, f"rank {rank} {how}")
    lost_peer = is_lost_peer_error(exited.error_output)
    signature = how if exited.code < 0 else "exit"
    return WorkerFailure(rank, at, f"rank {rank} {how}", exited.error_output, signature, lost_peer)


def find_root_cause(workers: Sequence[WorkerStatus], out_of_time: bool) -> WorkerFailure | None:
    """Returns None if nothing failed, or while a better answer may still come."""
    failures = [(failure, w) for w in workers if (failure := worker_failure(w))]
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
    summary = describe_early_exit(leaver.rank, first)
    return WorkerFailure(leaver.rank, min(leaver.at, first.at), summary, signature="left early")


def describe_early_exit(rank: int, victim: WorkerFailure) -> str:
    return f"rank {rank} exited with status 0 while rank {victim.rank} still needed it"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _describe_exit(code: int) -> str:
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
