"""Plays events to the core of a job of one node, on a clock of its own."""

import itertools

from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import LogEvent, SignalWorkers, StartWorkers
from elasticd.agent.core.model.cluster_state import Peer, PersistentState
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import CheckpointerInfo, SnapshotReport
from elasticd.agent.core.node import Node

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
SERIALS = itertools.count(1)


class Story:
    def __init__(
        self, workers=2, memory=None, max_restarts=None, now=1000.0, account=None, **policy
    ):
        me = Peer("a", "localhost:0", f"run{next(SERIALS)}")
        settings = JobSettings(nproc_per_node=workers, max_restarts=max_restarts)
        self.now = now
        self.memory = memory or PersistentState()
        self.node = Node(AgentPolicy(me, settings, **policy), self.memory, self.now)
        self.node.consensus_state.goodput = account
        self.actions = []
        self.launched = 0
        self.inspect = lambda rank: []  # what a look at a quiet worker shows
        self.survey = ScanResult()
        self.ranks = range(workers)
        self.tell(events.BackendRead(0, ""))

    def tell(self, *news):
        news = list(news)
        while news or (not self.node.is_finished and self.node.deadline <= self.now):
            assert len(self.actions) < 1_000_000, "the core does not come to rest"
            for action in self.node.step(news.pop(0) if news else events.Tick(), self.now):
                self.actions.append(action)
                if isinstance(action, actions.CompareAndSet):
                    news.append(events.CompareAndSetDone(0, str(next(SERIALS))))
                elif isinstance(action, actions.OpenStorePort):
                    news.append(events.StorePortOpened(action.generation, 1234))
                elif isinstance(action, actions.RunSelfTest):
                    news.append(events.SelfTestFinished(action.number))
                elif isinstance(action, actions.CheckHealth):
                    news.append(events.HealthChecked())
                elif isinstance(action, actions.DumpStacks):
                    news.append(events.StacksDumped(action.number))
                elif isinstance(action, actions.ScanCheckpoints):
                    news.append(events.CheckpointsScanned(self.survey))
                elif isinstance(action, actions.SampleWorkers):
                    news += [answer for rank in action.ranks for answer in self.inspect(rank)]
                elif isinstance(action, actions.PersistState):
                    self.memory = action.persistent_state

    def wait(self, seconds, until=lambda: False):
        """Ticks only when the core has asked for it, as the agent does."""
        end = self.now + seconds
        while not (self.node.is_finished or until()) and self.now < end:
            self.now = max(self.now, min(end, self.node.deadline))
            self.tell()

    def pause(self):
        """Waits for the next start, and returns how long that took."""
        began = self.now
        self.wait(3600, until=lambda: len(self.starts) > self.launched)
        return round(self.now - began, 1)

    def launch(self, warm=False, resume=None, step=None):
        self.pause()
        self.launched += 1
        self.tell(events.WorkersLaunched(None if warm else "cold"))
        self.tell(*(events.WorkerStarted(rank, 100 + rank) for rank in self.ranks))
        if resume is not None:
            self.tell(*(events.WorkerResumed(rank, resume) for rank in self.ranks))
        if step is not None:
            self.tell(*(events.WorkerStepped(rank, step) for rank in self.ranks))

    def saves(self, step, resumed_from, directory="run", serial=1):
        generation = self.starts[-1].generation
        staging = f"staging-{generation}-{serial}"
        series = CheckpointerInfo(
            generation, serial, 0, directory, staging, 3, None, resumed_from, resumed_from
        )
        self.tell(
            events.SnapshotsChanged(
                SnapshotReport(checkpointer=series, last_commit=(staging, step))
            )
        )

    def raises(self, rank, error="ValueError: bad", place="job.py:1"):
        self.now += 0.001
        self.tell(events.WorkerRaised(rank, self.now, error, place, f"Traceback\n{error}"))

    def exits(self, rank, code, last_words=""):
        self.now += 0.001
        self.tell(events.WorkerExited(rank, self.now, code, last_words), events.WorkerReaped(rank))

    def fails(self, code=-9, place=None):
        """Rank 0 fails, and the others obey the signal."""
        if place:
            self.raises(0, place=place)
        self.exits(0, 1 if place else code)
        for rank in self.ranks[1:]:
            self.exits(rank, -15)

    def records(self, kind):
        return [a.details for a in self.actions if isinstance(a, LogEvent) and a.type == kind]

    @property
    def starts(self):
        return [action for action in self.actions if isinstance(action, StartWorkers)]

    @property
    def signals(self):
        return [action.signal for action in self.actions if isinstance(action, SignalWorkers)]

    @property
    def verdict(self):
        return self.node.result if self.node.is_finished else None
