"""Plays events to the core on a clock of its own."""

from elasticd.agent.core import events, node
from elasticd.agent.core.actions import Record, SignalWorkers, StartWorkers
from elasticd.agent.core.job import Job

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


class Story:
    def __init__(self, workers=2, job=None, **policy):
        self.node = node.Node(node.Policy("a", workers, **policy), job or Job("run"))
        self.now = 1000.0
        self.actions = []
        self.ranks = range(workers)
        self.tell(events.Tick())

    def tell(self, *news):
        for event in news:
            self.node, actions = node.step(self.node, event, self.now)
            self.actions += actions

    def wait(self, seconds):
        """Ticks only when the core has asked for it, as the agent does."""
        end = self.now + seconds
        while not self.node.finished and (due := self.node.deadline) is not None and due <= end:
            self.now = max(self.now, due)
            self.tell(events.Tick())
        self.now = end

    def launch(self, warm=False, resume=None, step=None):
        self.wait((self.node.start_at or self.now) - self.now)
        self.tell(events.Launched(None if warm else "cold"))
        self.tell(*(events.WorkerStarted(rank, 100 + rank) for rank in self.ranks))
        if resume is not None:
            self.tell(*(events.WorkerResumed(rank, resume) for rank in self.ranks))
        if step is not None:
            self.tell(*(events.WorkerStepped(rank, step) for rank in self.ranks))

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
        return [a.details for a in self.actions if isinstance(a, Record) and a.type == kind]

    @property
    def starts(self):
        return [action for action in self.actions if isinstance(action, StartWorkers)]

    @property
    def signals(self):
        return [action.signal for action in self.actions if isinstance(action, SignalWorkers)]

    @property
    def verdict(self):
        return self.node.job.verdict if self.node.finished else None
