"""Finds the root cause among the failed workers of one node.

When one rank dies, its peers fail too with a lost connection, and they often exit before it does.
The culprit is therefore the earliest failure that is not a lost connection.
"""

import re
import signal
from collections.abc import Sequence

from msgspec import Struct

from elasticd.agent.core.diagnosis.job_log.lines import find_rule
from elasticd.agent.core.diagnosis.job_log.process_rules import DATA_LOADER_KILLED
from elasticd.agent.core.diagnosis.job_log.rules import Strike
from elasticd.agent.core.diagnosis.job_log.verdict import classify_worker_error
from elasticd.agent.core.events import WorkerExited, WorkerLoggedNcclError, WorkerRaised
from elasticd.agent.core.messages import WorkerFailure
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import FaultDomain
from elasticd.agent.core.model.job import EXIT_USAGE
from elasticd.agent.runtime.ipc.worker_messages import GiveUpRequest

# The longest time from the first failure to the choice of a root cause.
ROOT_CAUSE_TIMEOUT_S = 5.0
# These come from outside the process, so its error output says nothing about the cause.
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_BROKEN_NODE_DOMAINS = (FaultDomain.GPU, FaultDomain.NODE)
# How argparse, HfArgumentParser, jsonargparse, click, absl, fire and tyro reject an unknown flag.
_UNKNOWN_FLAG_ERROR = re.compile(
    "unrecognized (argument|option)s?:|arguments are not used by the HfArgumentParser"
    "|No such option|Unknown command line flag|Could not consume arg",
    re.IGNORECASE,
)
_USAGE_LINE = re.compile(r"^usage: |^\S+: error: ", re.IGNORECASE | re.MULTILINE)


class WorkerStatus(Struct, frozen=True):
    """What the core knows about one local worker in the current generation."""

    rank: int
    pid: int | None = None
    raised: WorkerRaised | None = None
    logged: WorkerLoggedNcclError | None = None
    gave_up: GiveUpRequest | None = None
    exited: WorkerExited | None = None
    is_gone: bool = False  # its entire process tree has exited
    interrupt_timeout_s: float | None = None  # set once it is in a restartable function
    is_interrupted: bool = False
    not_reusable_reason: str | None = None  # why its process cannot be kept across a restart


def worker_failure(worker: WorkerStatus) -> WorkerFailure | None:
    """Describes how the worker has failed, or returns None if it has not."""
    rank, raised, logged, exited = worker.rank, worker.raised, worker.logged, worker.exited
    if exited and exited.code == 0:
        return None
    if logged and not (raised and raised.at < logged.at):
        line, _, detail = logged.line.partition("\n")
        failure = WorkerFailure(rank, logged.at, f"rank {rank} logged: {line}", detail, "logged")
        return _with_cause(failure, logged.line)
    first_sign = raised or exited
    if first_sign is None:
        return None
    at = first_sign.at
    if worker.gave_up:
        reason = worker.gave_up.reason
        failure = WorkerFailure(rank, at, reason, exit_status=worker.gave_up.status)
        return replace(_with_cause(failure, reason), lost_peer=False)
    if raised and raised.summary:
        return _exception_failure(raised)
    if exited:
        return _exit_failure(exited, at)
    return WorkerFailure(rank, at, f"rank {rank} called sys.exit with an error, but did not exit")


def find_root_cause(workers: Sequence[WorkerStatus], out_of_time: bool) -> WorkerFailure | None:
    """Returns the culprit's failure, or None if nothing failed or better evidence may follow."""
    failures = [(failure, worker) for worker in workers if (failure := worker_failure(worker))]
    if not failures:
        return None
    first, worker = min(failures, key=lambda pair: (symptom_level(pair[0]), pair[0].at))
    if not first.lost_peer:
        # Let its exit handlers finish, since they may be flushing the log that explains it.
        return first if worker.exited or out_of_time else None
    all_have_ended = all(w.exited or (w.raised and w.raised.is_waiting) for w in workers)
    if not (all_have_ended or out_of_time):
        return None
    clean_exits = [w.exited for w in workers if w.exited and w.exited.code == 0]
    if not clean_exits:
        return first
    early_exit = min(clean_exits, key=lambda exited: exited.at)
    summary = describe_early_exit(early_exit.rank, first)
    at = min(early_exit.at, first.at)
    return WorkerFailure(early_exit.rank, at, summary, signature="early exit")


def symptom_level(failure: WorkerFailure | None) -> int:
    """Returns 0 for a rank's own fault, 1 for a victim that names a network error, and else 2."""
    if failure is None or not failure.lost_peer:
        return 0
    return 1 if failure.fault_domain is FaultDomain.NETWORK else 2


def needs_self_test(failure: WorkerFailure) -> bool:
    """Returns True if the worker's error may mean that its GPU or its node's driver is broken."""
    if not failure.cause or failure.fault_domain not in _BROKEN_NODE_DOMAINS:
        return False
    rule = find_rule(failure.cause)  # None for a line of the kernel log
    return rule is None or rule.strike is not Strike.NEVER


def has_killed_child(failure: WorkerFailure) -> bool:
    """Returns True if a worker failed because a child process, such as a data loader, was killed.

    Only the error's summary line is searched, since a traceback may merely quote the signal's name.
    """
    return "SIGKILL" in failure.summary or failure.cause == DATA_LOADER_KILLED.cause


def describe_early_exit(rank: int, victim: WorkerFailure) -> str:
    return f"rank {rank} exited with status 0 while rank {victim.rank} still needed it"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _with_cause(failure: WorkerFailure, error_text: str) -> WorkerFailure:
    error = classify_worker_error(error_text)
    if error.rule is None or error.rule.fault_domain is FaultDomain.NONE:
        return failure
    domain = error.rule.fault_domain
    return replace(failure, cause=error.rule.cause, fault_domain=domain, lost_peer=error.is_victim)


def _exception_failure(raised: WorkerRaised) -> WorkerFailure:
    failure = WorkerFailure(
        rank=raised.rank,
        at=raised.at,
        summary=f"rank {raised.rank} raised {raised.summary}",
        detail=raised.traceback,
        signature="preload mismatch" if raised.is_preload_mismatch else raised.location,
        fault_domain=FaultDomain.USER,
        is_exception=True,
        is_preload_mismatch=raised.is_preload_mismatch,
        is_usage_error=bool(_UNKNOWN_FLAG_ERROR.search(raised.summary)),
    )
    return _with_cause(failure, raised.traceback or raised.summary)


def _exit_failure(exited: WorkerExited, at: float) -> WorkerFailure:
    if exited.code < 0:
        number = -exited.code
        signature = signal_name(number)
        summary = f"rank {exited.rank} was killed by {signature}"
    else:
        number = None
        signature = "exit"
        summary = f"rank {exited.rank} exited with status {exited.code}"
    if number in _EXTERNAL_SIGNALS:
        return WorkerFailure(exited.rank, at, summary, signal=number)
    failure = WorkerFailure(exited.rank, at, summary, exited.error_output, signature, signal=number)
    failure = _with_cause(failure, exited.error_output)
    if number is None and _is_usage_error(exited):
        return replace(failure, is_usage_error=True)
    if number == signal.SIGSEGV and not (failure.lost_peer or needs_self_test(failure)):
        return replace(failure, cause="segfault", fault_domain=FaultDomain.USER)
    return failure


def _is_usage_error(exited: WorkerExited) -> bool:
    output = exited.error_output
    has_usage_line = exited.code == EXIT_USAGE and _USAGE_LINE.search(output)
    return bool(has_usage_line or _UNKNOWN_FLAG_ERROR.search(output))
