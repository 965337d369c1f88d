"""The error texts of NCCL, gloo and c10d, as regular expressions.

`log_patterns` uses the public ones to name the cause of a line. The functions here tell a victim
from a culprit, and notice that NCCL is about to end a process.
"""

import re

NCCL_TIMEOUT = r"caught collective operation timeout"
NCCL_WATCHDOG_STUCK = r"watchdog got stuck"
NCCL_DUMP_SIGNAL = r"(Observed flight recorder|Received a) dump signal"
NCCL_IB_COMPLETION_ERROR = r"NET/IB ?:.*Got completion .*with (error|status)"
NCCL_REMOTE_ERROR = r"ncclRemoteError|remote process exited|communicator was aborted"
GLOO_TIMEOUT = r"Timed out waiting \d+ms"
GLOO_PEER_CLOSED = r"gloo/transport|Connection closed by (remote )?peer"
C10D_NETWORK_ERROR = r"DistNetworkError"
C10D_STORE_ERROR = r"DistStoreError|Failed to recv, got 0 bytes"


# Wider than the patterns above, because the wording varies between releases of torch and between
# NCCL's network plugins, and a victim that is not recognized would be blamed.
_LOST_PEER_PATTERNS = (
    GLOO_PEER_CLOSED,
    C10D_NETWORK_ERROR,
    NCCL_WATCHDOG_STUCK,
    r"ncclRemoteError|remote process exited|NCCL communicator was aborted",
    r"collective operation timeout|dump signal",
    r"Got completion .*with (error|status)",
    # Any socket or pipe can break, such as a data loader's. Only those between ranks count.
    r"(NCCL WARN|\[c10d\]|Dist\w*Error: |Last error:\n).*(Connection reset by peer|Broken pipe)",
)
# A match restarts the job, so these must not match a line that a healthy job can print.
_FATAL_NCCL_PATTERNS = (
    f"Watchdog {NCCL_TIMEOUT}",
    NCCL_WATCHDOG_STUCK,
    NCCL_DUMP_SIGNAL,
    r"found async exception",
    r"(Exception \(either an error or timeout\)|failure) detected by watchdog",
    r"NCCL WARN NET/IB ?:.*Got completion",
)
_LOST_PEER = re.compile("|".join(_LOST_PEER_PATTERNS))
_FATAL_NCCL_ERROR = re.compile("|".join(_FATAL_NCCL_PATTERNS).encode())
_MAX_LINE_BYTES = 1000


def is_lost_peer_error(text: str) -> bool:
    """Returns True if the text has an error that another rank's failure can cause."""
    return bool(_LOST_PEER.search(text))


def find_fatal_nccl_line(output: bytes) -> str | None:
    """Returns the first line after which NCCL's watchdog would sleep a minute and then abort."""
    if b"NCCL" not in output:  # much cheaper than the search, and this runs on all output
        return None
    match = _FATAL_NCCL_ERROR.search(output)
    if match is None:
        return None
    line_start = output.rfind(b"\n", 0, match.start()) + 1
    line = output[line_start:].partition(b"\n")[0]
    return line[:_MAX_LINE_BYTES].decode(errors="replace").strip()
