"""The job's events: an append-only log, which every node copies to its journal in order.

A cluster state holds only the number of the last event. The events reach a node in two ways:

- A state travels with its *tail*: the newest events, from the first one that a member may lack.
  The voters or the backend store the tail with the state, so an event is as durable as its commit.
- A node that still lacks events says so in a heartbeat, and the leader answers with a batch.

Every node keeps the recent events in memory, since it may be the next leader.
"""

from collections.abc import Iterable, Sequence

from elasticd.agent.core.actions import Action, LogEvent
from elasticd.agent.core.journal_events import EventsMissedEntry, entry_details
from elasticd.agent.core.model.cluster_state import ClusterState, JobEvent, PersistentState

HISTORY_EVENTS = 32  # a node that joins receives this many earlier events
MAX_LOG_BYTES = 8 << 20
MAX_BATCH_BYTES = 128 << 10
_MAX_TAIL_BYTES = 512 << 10
# A backend's value holds about 1 MiB. The members and the tail share this much of it.
MAX_VALUE_BYTES = 912 << 10
_BYTES_PER_MEMBER = 400
_KEPT_RUNS = 16

Events = tuple[JobEvent, ...]


class EventLog:
    """Appends a `LogEvent` to `actions` for each committed event, once and in order."""

    def __init__(self, persisted: PersistentState, actions: list[Action]) -> None:
        self._actions = actions
        self._positions_by_run = dict(persisted.journal_positions)
        self._proposal: tuple[ClusterState, Events] | None = None
        self._accepted = stored = persisted.cluster_state
        self._tail = persisted.events  # of the accepted state, so it may not be committed
        self._start_run(stored.job.run_id if stored else "", persisted.last_logged_event)
        is_committed, logged = persisted.committed, persisted.last_logged_event
        self._store(event for event in self._tail if is_committed or event.number <= logged)

    def _start_run(self, run_id: str, last_logged: int = 0) -> None:
        self._run_id = run_id
        self._events: dict[int, JobEvent] = {}  # committed ones, by number; it may have gaps
        self._size = 0
        self._position = max(last_logged, self._positions_by_run.pop(run_id, 0))
        self._last_committed = 0
        self._has_begun = False
        self._history_up_to = 0  # these events happened before this node joined
        self._optional_up_to = 0  # it is no loss if these are missing
        # After a rewind: the events in the journal that may differ from the job's.
        self._unverified: dict[int, JobEvent] = {}
        self._unverified_up_to = 0

    @property
    def last_logged(self) -> int:
        """The number of the last event that the journal has, or has reported as missed."""
        return max(self._position, self._unverified_up_to)

    @property
    def position(self) -> int | None:
        """The event after which the node wants more. None until it knows of a commit in the run."""
        return self._position if self._has_begun else None

    @property
    def lacks_events(self) -> bool:
        return self._position < self._last_committed

    def propose(self, cluster: ClusterState, new_events: Sequence[JobEvent], after: int) -> None:
        """Builds the tail of this leader's proposal. All members have the events up to `after`."""
        is_same_run = cluster.job.run_id == self._run_id
        earlier = [event for event in self._tail if is_same_run and event.number > after]
        self._proposal = cluster, (*newest(earlier, max_tail_bytes(cluster)), *new_events)

    def tail(self, cluster: ClusterState) -> Events:
        if self._proposal and self._proposal[0] is cluster:
            return self._proposal[1]
        return self._tail if cluster is self._accepted else ()

    def tail_with_history(self, cluster: ClusterState | None) -> Events:
        """Returns the events to store with a state, for a node that may have no other source."""
        if cluster is None:
            return ()
        tail = self.tail(cluster)
        numbers = range(cluster.last_event - HISTORY_EVENTS, cluster.last_event - len(tail))
        history = [self._events[n + 1] for n in numbers if n + 1 in self._events]
        return newest([*history, *tail], max_tail_bytes(cluster), last=cluster.last_event)

    def batch(self, after: int, up_to: int) -> tuple[Events, int]:
        """Returns the next committed events that this node has, and the last number covered."""
        events, size = [], 0
        for number in range(max(after + 1, min(self._events, default=up_to)), up_to + 1):
            if event := self._events.get(number):
                events.append(event)
                size += event.size
                if size >= MAX_BATCH_BYTES:
                    return tuple(events), number
        return tuple(events), up_to

    def on_accept(self, cluster: ClusterState, tail: Events, is_own: bool) -> None:
        if cluster.job.run_id != self._run_id:
            self._positions_by_run[self._run_id] = self.last_logged
            self._positions_by_run = dict(list(self._positions_by_run.items())[-_KEPT_RUNS:])
            self._start_run(cluster.job.run_id)
        elif self._may_reuse_numbers(cluster, is_own):
            self._rewind(cluster, doubtful_count=0 if is_own else HISTORY_EVENTS)
        self._tail = tail or self.tail(cluster)
        self._accepted, self._proposal = cluster, None

    def extend_tail(self, tail: Events, is_committed: bool) -> None:
        """Takes another node's tail of the accepted state, if it reaches further back."""
        if len(tail) > len(self._tail):
            self._tail = tail
            if is_committed:
                self.add(tail)

    def on_commit(self, cluster: ClusterState, is_participant: bool, is_member: bool) -> None:
        if is_participant:
            if not self._has_begun:
                self._begin(cluster, is_member)
            self._last_committed = cluster.last_event
        self.add(self.tail(cluster))

    def add(self, committed_events: Events) -> None:
        self._store(committed_events)
        self._write()
        if self._size > MAX_LOG_BYTES:
            kept = newest([self._events[n] for n in sorted(self._events)], MAX_LOG_BYTES // 2)
            self._events, self._size = {}, 0
            self._store(kept)

    def skip_missing(self, now: float, up_to: int | None = None) -> None:
        """Reports the events that this node cannot get, and continues with those after them."""
        if self.lacks_events:  # a tail that is not committed may begin with events that are
            self.add(tuple(event for event in self._tail if event.number <= self._last_committed))
        end = self._last_committed if up_to is None else min(up_to, self._last_committed)
        while self._position < end:
            first = max(self._position, self._optional_up_to, self._unverified_up_to) + 1
            self._position = min([end, *(n - 1 for n in self._events if n > self._position)])
            if first <= self._position:
                self._report_gap(first, self._position, now)
            self._write()

    def _begin(self, cluster: ClusterState, is_member: bool) -> None:
        """Decides where the journal starts. A node that returns gets all that it has missed."""
        self._has_begun = True
        before_history = max(0, cluster.last_event - HISTORY_EVENTS)
        if self.last_logged:
            self._history_up_to = before_history
        else:
            self._position = before_history
            self._history_up_to = self._optional_up_to = 0 if is_member else cluster.last_event

    def _may_reuse_numbers(self, cluster: ClusterState, is_own: bool) -> bool:
        """Returns True after a forced quorum, or if the job continues from an older state.

        That happens if a leader that needs no other vote dies after it has written the journal and
        before job.json, or if a backend has lost its value.
        """
        if self._accepted and self._accepted.version.cluster_id != cluster.version.cluster_id:
            return True
        return cluster.last_event < (self.last_logged if is_own else self._last_committed)

    def _rewind(self, cluster: ClusterState, doubtful_count: int) -> None:
        """Fetches the last events again, since the job may have given their numbers to others."""
        self._unverified |= self._events
        self._unverified_up_to = min(self.last_logged, cluster.last_event)
        self._position = max(0, min(self._position, self._unverified_up_to - doubtful_count))
        self._last_committed = 0
        last_kept = self._position if doubtful_count else cluster.last_event
        kept = [event for event in self._events.values() if event.number <= last_kept]
        self._events, self._size = {}, 0
        self._store(kept)

    def _store(self, events: Iterable[JobEvent]) -> None:
        for event in events:
            if event.number not in self._events:
                self._events[event.number] = event
                self._size += event.size

    def _write(self) -> None:
        while self.lacks_events and (event := self._events.get(self._position + 1)):
            self._position = number = event.number
            if number <= self._unverified_up_to and self._unverified.get(number, event) == event:
                continue
            self._unverified, self._unverified_up_to = {}, 0
            self._log(event, is_history=number <= self._history_up_to)

    def _report_gap(self, first: int, last: int, now: float) -> None:
        entry: EventsMissedEntry = {"type": "events_missed", "first": first, "last": last}
        generation = self._accepted.job.generation if self._accepted else 0
        event = JobEvent(last, round(now, 6), entry["type"], generation, entry_details(entry))
        self._log(event, is_history=False)

    def _log(self, event: JobEvent, is_history: bool) -> None:
        event_id = f"{self._run_id}/{event.number}"
        self._actions.append(
            LogEvent(event.time, event.type, event.generation, event.details, is_history, event_id)
        )


def max_tail_bytes(cluster: ClusterState) -> int:
    free_bytes = MAX_VALUE_BYTES - _BYTES_PER_MEMBER * len(cluster.members)
    return min(_MAX_TAIL_BYTES, max(MAX_BATCH_BYTES, free_bytes))


def newest(events: Sequence[JobEvent], max_bytes: int, last: int | None = None) -> Events:
    """Returns the newest events that fit. With `last`, they are consecutive and end there."""
    count = 0
    for event in reversed(events):
        max_bytes -= event.size
        if max_bytes < 0 or (last is not None and event.number != last - count):
            break
        count += 1
    return tuple(events[len(events) - count :])
