"""What one agent knows of the job, whichever role it has, and the rule for learning more."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, Direct, Memory, Note, Remember, Send, Swap
from elasticd.agent.core.faults import HealthPolicy
from elasticd.agent.core.goodput import Account
from elasticd.agent.core.launch_command import LaunchCommand
from elasticd.agent.core.messages import Beat, Message, Notice, Report
from elasticd.agent.core.record import JobState, Peer, Record, supersedes
from elasticd.agent.core.settings import Settings
from elasticd.agent.core.stock import Directive
from elasticd.agent.core.vitals import Vitals


@dataclass(frozen=True)
class Policy:
    me: Peer
    settings: Settings
    # An external store decides who leads and what is committed. An embedded one dies with its
    # host, so there a majority of the nodes decides, and the stores only tell where the job is.
    store_decides: bool = True
    last_call_s: float = 3.0
    join_timeout_s: float = 600.0
    stop_grace_s: float = 30.0
    restart_grace_s: float = 3.0
    health: HealthPolicy | None = None  # None where another launcher owns the workers
    is_idle: bool = False  # there is nothing to run, only the node to watch
    surveys: bool = False  # another trainer's checkpoints are followed
    last_step: int | None = None  # an exit before it is no success
    command: LaunchCommand | None = None  # None where the nodes' commands are not compared


class Knowledge:
    def __init__(self, policy: Policy, memory: Memory) -> None:
        self.policy = policy
        self.me = policy.me
        self.settings = policy.settings
        self._first_memory = memory
        # A run with other settings or another command cannot be resumed. A run that this node
        # founds still carries on its generation numbers and what it knew of its checkpoints.
        self.predecessor: Record | None = None
        if memory.record and not memory.record.settings.matches(self.settings):
            self.predecessor, memory = memory.record, Memory(quarantine=memory.quarantine)
        self.accepted = memory.record
        self.committed = memory.record if memory.committed else None
        self.promised = memory.promised
        self.noted = memory.noted
        self.quarantine = memory.quarantine
        # Has it known this run unfinished? Then the verdict is its own, even if it was away.
        self.involved = bool(memory.record and not (memory.committed and memory.record.job.verdict))
        self.was_admitted = False  # has this agent been a member since it started?
        self._former_run = memory.record.job.run if memory.record and self.involved else ""
        self.command = policy.command and replace(policy.command, former_run=self._former_run)
        self.hosting = False
        self.report = Report()
        self.directive = Directive()
        self.account: Account | None = None
        self.vitals: Callable[[float], Vitals] = lambda now: Vitals()
        self.describe: Callable[[], dict[str, Any]] = dict
        self.sightings: dict[int, events.Seen] = {}
        self.store_failures: dict[int, str] = {}
        self.store_failed_at = 0.0
        self.swapping: dict[int, Notice] = {}
        self.actions: list[Action] = []

    @property
    def record(self) -> Record | None:
        """The newest committed record of the run that this node belongs to."""
        return self.committed if self.involved else None

    @property
    def is_settled(self) -> bool:
        return self.accepted is self.committed

    def learn(self, record: Record, committed: bool, led: bool, have_leader: bool) -> bool:
        """Takes a record from anywhere if it is the better one. Returns whether it was new."""
        old = self.accepted
        if not (record.settings.matches(self.settings) or (committed and record.job.verdict)):
            return False
        if old and old.stamp.lineage == record.stamp.lineage:
            if committed and record.stamp == old.stamp:
                self.commit(old)
            if record.stamp <= old.stamp or (record.stamp.epoch < self.promised and not committed):
                return False
        elif old and not supersedes(record, old, led, have_leader):
            return False
        self.accept(record, committed)
        return True

    def accept(self, record: Record, committed: bool) -> None:
        old = self.accepted
        if old is None or old.stamp.lineage != record.stamp.lineage:
            self.promised = 0
        if old is None or old.job.run != record.job.run:
            self.noted = 0
        self.accepted = record
        self.promised = max(self.promised, record.stamp.epoch)
        self.involved = not record.job.verdict or (self.involved and self._is_own_result(record))
        if committed:
            self.commit(record)
        else:
            self._remember(binding=True)

    def commit(self, record: Record) -> None:
        if self.committed is record:
            return
        self.committed = record
        if member := record.member(self.me):
            self.quarantine = member.quarantine
            self.was_admitted = True
        if self.involved:
            is_history = not (self.noted or member)
            for entry in record.entries:
                if entry.number > self.noted:
                    self.noted = entry.number
                    self.actions.append(
                        Note(entry.time, entry.type, entry.generation, entry.details, is_history)
                    )
        self._remember(binding=False)

    def forget_unjoined_run(self) -> None:
        """Takes a run that has refused this node off its disk, so that it never resumes that."""
        first = self._first_memory
        if self.accepted and not (first.record and first.record.job.run == self.accepted.job.run):
            self.actions.append(Remember(first, binding=False))

    def set_script_digest(self, digest: str) -> None:
        self.command = self.command and replace(self.command, script_digest=digest)

    def obey(self, directive: Directive | None) -> None:
        if directive and directive != self.directive:
            self.directive = directive
            self.actions.append(Direct(directive))

    def copy_account(self, account: Account | None, now: float) -> None:
        if account:
            self.account = replace(account, at=now)

    def promise(self, epoch: int) -> None:
        self.promised = epoch
        self._remember(binding=True)

    def send(self, address: str, message: Message) -> None:
        if address != self.me.address:
            self.actions.append(Send(address, message))

    def beat(self, now: float) -> Beat:
        stamp = self.accepted.stamp if self.accepted else None
        state = (self.is_settled, self.promised, self.report, self.vitals(now), self.describe())
        account = self.account and self.account.until(now)
        command = None if self.was_admitted else self.command
        return Beat(self.me, self.settings, stamp, *state, account, command)

    def notice(self, led: bool, is_answer: bool = False) -> Notice:
        return Notice(self.me, self.accepted, self.is_settled, led, is_answer)

    def swap(self, store: int, notice: Notice) -> None:
        """Does nothing unless it is known what the store holds now."""
        if store in self.sightings and store not in self.swapping:
            self.swapping[store] = notice
            self.actions.append(Swap(store, self.sightings[store].version, notice))

    def observe(self, event: events.Seen | events.Swapped | events.StoreFailed) -> None:
        store = event.store
        if isinstance(event, events.Seen):
            self.sightings[store] = event
            self.store_failures.pop(store, None)
        elif isinstance(event, events.StoreFailed):
            self.sightings.pop(store, None)
            self.store_failures[store] = event.reason
        else:
            written = self.swapping.pop(store)
            self.sightings.pop(store, None)
            if event.version is not None:
                self.sightings[store] = events.Seen(store, event.version, written)

    def _is_own_result(self, ended: Record) -> bool:
        """Returns False if the run that has ended may have run another script than this node's."""
        if not ended.settings.matches(self.settings):
            return False
        verdict = ended.job.verdict
        if self.command is None or not (verdict and verdict.state is JobState.SUCCEEDED):
            return True
        return bool(self.was_admitted or ended.member(self.me) or self._former_run)

    def _remember(self, binding: bool) -> None:
        memory = Memory(self.accepted, self.is_settled, self.promised, self.noted, self.quarantine)
        self.actions.append(Remember(memory, binding))
