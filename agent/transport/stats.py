"""Counts the bytes that an agent sends to its peers, and the frames that it drops."""

import logging
import math
import time
from collections import Counter
from enum import Enum
from typing import Literal

log = logging.getLogger(__name__)

Direction = Literal["sent", "received"]

_LOG_INTERVAL_S = 60.0  # for each direction and reason
_USUAL_UNREACHABLE = 100


class DropReason(Enum):
    """The name in lower case is the metric's label. The value is the text for the log."""

    UNREACHABLE = "there is no connection to that peer"
    BACKED_UP = "the peer does not read its messages. Check that node and the network"
    TOO_LARGE = "a frame exceeds the size limit"
    NOT_PERSISTED = "job.json could not be written first. Check the disk of the state directory"
    OVERLOADED = "this agent has too many requests in progress"
    NO_DESCRIPTOR = "this agent has too many open files. `elasticctl doctor` checks the limit"
    MALFORMED = "the data is not a valid message of elasticd"
    WRONG_SIGNATURE = "the signature is wrong. The peer has another --rdzv-id or another secret"
    OTHER_RELEASE = (
        "the peer runs a release of elasticd with another protocol. Install the same release on "
        "all nodes of the job, and restart their agents"
    )


class FrameError(ValueError):
    def __init__(self, reason: DropReason) -> None:
        super().__init__(reason.value)
        self.reason = reason


class TransportStats:
    def __init__(self) -> None:
        self.sent_bytes = 0
        self.dropped = Counter[tuple[Direction, DropReason]]()
        self._logged_at: dict[tuple[Direction, DropReason], float] = {}

    def count_drop(
        self, direction: Direction, reason: DropReason, peer: str, count: int = 1
    ) -> None:
        key, now = (direction, reason), time.monotonic()
        self.dropped[key] += count
        # A few messages are dropped whenever a peer exits, which the job reports by itself.
        is_usual = reason is DropReason.UNREACHABLE and self.dropped[key] < _USUAL_UNREACHABLE
        if is_usual or now < self._logged_at.get(key, -math.inf) + _LOG_INTERVAL_S:
            return
        self._logged_at[key] = now
        way = "to" if direction == "sent" else "from"
        text = "dropped a message %s %r (%d so far for this reason): %s"
        log.warning(text, way, peer, self.dropped[key], reason.value)
