"""Plays events to the core of a job of one node, on a clock of its own."""

import itertools

from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import Memory, Note, SignalWorkers, StartWorkers
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.node import Node
from elasticd.agent.core.record import Peer
from elasticd.agent.core.scout import Survey
from elasticd.agent.core.settings import Settings
from elasticd.agent.core.stock import Series, Stock

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
SERIALS = itertools.count(1)


class Story:
    def __init__(
        self, workers=2, memory=None, max_restarts=None, now=1000.0, account=None, **policy
    ):
        me = Peer("a", "localhost:0", f"run{next(SERIALS)}")
        settings = Settings(nproc_per_node=workers, max_restarts=max_restarts)
        self.now = now
        self.memory = memory or Memory()
        self.node = Node(Policy(me, settings, **policy), self.memory, self.now)
        self.node.known.account = account
        self.actions = []
        self.launched = 0
        self.inspect = lambda rank: []  # what a look at a quiet worker shows
        self.survey = Survey()
        self.ranks = range(workers)
        self.tell(events.Seen(0, ""))

    def tell(self, *news):
        news = list(news)
        while news or (not self.node.finished and self.node.deadline <= self.now):
            assert len(self.actions) < 1_000_000, "the core does not come to rest"
            for action in self.node.step(news.pop(0) if news else events.Tick(), self.now):
                self.actions.append(action)
                if isinstance(action, actions.Swap):
                    news.append(events.Swapped(0, str(next(SERIALS))))
                elif isinstance(action, actions.Prepare):
                    news.append(events.Prepared(action.generation, 1234))
                elif isinstance(action, actions.SelfTest):
                    news.append(events.Tested(action.number))
                elif isinstance(action, actions.CheckHealth):
                    news.append(events.Checked())
                elif isinstance(action, actions.Examine):
                    news.append(events.Examined(action.number))
                elif isinstance(action, actions.TakeSurvey):
                    news.append(events.Surveyed(self.survey))
                elif isinstance(action, actions.Inspect):
                    news += [answer for rank in action.ranks for answer in self.inspect(rank)]
                elif isinstance(action, actions.Remember):
                    self.memory = action.memory

    def wait(self, seconds, until=lambda: False):
        """Ticks only when the core has asked for it, as the agent does."""
        end = self.now + seconds
        while not (self.node.finished or until()) and self.now < end:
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
        self.tell(events.Launched(None if warm else "cold"))
        self.tell(*(events.WorkerStarted(rank, 100 + rank) for rank in self.ranks))
        if resume is not None:
            self.tell(*(events.WorkerResumed(rank, resume) for rank in self.ranks))
        if step is not None:
            self.tell(*(events.WorkerStepped(rank, step) for rank in self.ranks))

    def saves(self, step, resumed_from, directory="run", serial=1):
        generation = self.starts[-1].generation
        staging = f"staging-{generation}-{serial}"
        series = Series(
            generation, serial, 0, directory, staging, 3, None, resumed_from, resumed_from
        )
        self.tell(events.Stocked(Stock(series=series, committed=(staging, step))))

    def raises(self, rank, error="ValueError: bad", place="job.py:1"):
        self.now += 0.001
        self.tell(events.WorkerRaised(rank, self.now, error, place, f"Traceback\n{error}"))

    def exits(self, rank, code, last_words=""):
        self.now += 0.001
        self.tell(events.WorkerExited(rank, self.now, code, last_words), events.WorkerGone(rank))

    def fails(self, code=-9, place=None):
        """Rank 0 fails, and the others obey the signal."""
        if place:
            self.raises(0, place=place)
        self.exits(0, 1 if place else code)
        for rank in self.ranks[1:]:
            self.exits(rank, -15)

    def records(self, kind):
        return [a.details for a in self.actions if isinstance(a, Note) and a.type == kind]

    @property
    def starts(self):
        return [action for action in self.actions if isinstance(action, StartWorkers)]

    @property
    def signals(self):
        return [action.signal for action in self.actions if isinstance(action, SignalWorkers)]

    @property
    def verdict(self):
        return self.node.verdict if self.node.finished else None
