"""Drives the core of a one-node job with scripted events, on a simulated clock."""

import itertools

from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import LogEvent, SignalWorkers, StartWorkers
from elasticd.agent.core.model.cluster_state import Peer, PersistentState
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import CheckpointerInfo, SnapshotReport
from elasticd.agent.core.node import Node
from elasticd.agent.runtime.ipc.worker_messages import StepCompleted, TrainingResumed

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
_unique_numbers = itertools.count(1)


class Story:
    """Takes the agent's role: passes events to a `Node`, and answers the actions it returns."""

    def __init__(
        self,
        workers=2,
        persistent_state=None,
        max_restarts=None,
        now=1000.0,
        goodput=None,
        **policy,
    ):
        me = Peer("a", "localhost:0", f"run{next(_unique_numbers)}")
        settings = JobSettings(nproc_per_node=workers, max_restarts=max_restarts)
        self.now = now
        self.persistent_state = persistent_state or PersistentState()
        self.node = Node(AgentPolicy(me, settings, **policy), self.persistent_state, now, goodput)
        self.actions = []
        self.launched = 0
        self.inspect = lambda rank: []  # returns the events that probing a stalled worker yields
        self.scan_result = ScanResult()
        self.ranks = range(workers)
        self.tell(events.BackendRead(0, ""))

    def tell(self, *new_events):
        """Passes the events to the core, then the answers to its actions and any due ticks."""
        queue = list(new_events)
        while queue or (not self.node.is_finished and self.node.deadline <= self.now):
            assert len(self.actions) < 1_000_000, "the core never stops returning actions"
            for action in self.node.step(queue.pop(0) if queue else events.Tick(), self.now):
                self.actions.append(action)
                queue += self._answer(action)

    def _answer(self, action):
        match action:
            case actions.CompareAndSet():
                return [events.CompareAndSetDone(0, str(next(_unique_numbers)))]
            case actions.OpenStorePort():
                return [events.StorePortOpened(action.generation, 1234)]
            case actions.RunSelfTest():
                return [events.SelfTestFinished(action.number)]
            case actions.CheckHealth():
                return [events.HealthChecked()]
            case actions.DumpStacks():
                return [events.StacksDumped(action.number)]
            case actions.ScanCheckpoints():
                return [events.CheckpointsScanned(self.scan_result)]
            case actions.SampleWorkers():
                return [answer for rank in action.ranks for answer in self.inspect(rank)]
            case actions.PersistState():
                self.persistent_state = action.persistent_state
        return []

    def sends(self, rank, *messages):
        self.tell(*(events.WorkerMessage(rank, message) for message in messages))

    def all_send(self, message):
        self.tell(*(events.WorkerMessage(rank, message) for rank in self.ranks))

    def wait(self, seconds, until=lambda: False):
        """Advances the clock. Like the agent, ticks only when the core has asked for it."""
        end = self.now + seconds
        while not (self.node.is_finished or until()) and self.now < end:
            self.now = max(self.now, min(end, self.node.deadline))
            self.tell()

    def wait_for_start(self):
        """Waits until the core starts the next generation, and returns how long that took."""
        began = self.now
        self.wait(3600, until=lambda: len(self.starts) > self.launched)
        return round(self.now - began, 1)

    def launch(self, warm=False, resume=None, step=None):
        self.wait_for_start()
        self.launched += 1
        self.tell(events.WorkersLaunched(None if warm else "cold"))
        self.tell(*(events.WorkerStarted(rank, 100 + rank) for rank in self.ranks))
        if resume is not None:
            self.all_send(TrainingResumed(resume))
        if step is not None:
            self.all_send(StepCompleted(step))

    def saves(self, step, resumed_from, directory="run", index=1):
        generation = self.starts[-1].generation
        staging = f"staging-{generation}-{index}"
        checkpointer = CheckpointerInfo(
            generation, index, 0, directory, staging, 3, None, resumed_from, resumed_from
        )
        report = SnapshotReport(checkpointer=checkpointer, last_commit=(staging, step))
        self.tell(events.SnapshotsChanged(report))

    def raises(self, rank, error="ValueError: bad", location="job.py:1"):
        self.now += 0.001
        self.tell(events.WorkerRaised(rank, self.now, error, location, f"Traceback\n{error}"))

    def exits(self, rank, code, error_output=""):
        self.now += 0.001
        exited = events.WorkerExited(rank, self.now, code, error_output)
        self.tell(exited, events.WorkerReaped(rank))

    def fails(self, code=-9, location=None):
        """Rank 0 exits with `code`, or raises at `location`. The others exit on SIGTERM."""
        if location:
            self.raises(0, location=location)
        self.exits(0, 1 if location else code)
        for rank in self.ranks[1:]:
            self.exits(rank, -15)

    def logged(self, entry_type):
        """Returns the details of the journal entries of one type."""
        return [a.details for a in self.actions if isinstance(a, LogEvent) and a.type == entry_type]

    @property
    def starts(self):
        return [action for action in self.actions if isinstance(action, StartWorkers)]

    @property
    def signals(self):
        return [action.signal for action in self.actions if isinstance(action, SignalWorkers)]

    @property
    def result(self):
        return self.node.result if self.node.is_finished else None
