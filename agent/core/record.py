"""The record: everything that holds for the job as a whole. Only the leader changes it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any

from elasticd.agent.core import directory_history
from elasticd.agent.core.budget import Budget
from elasticd.agent.core.directory_history import DirectoryHistory
from elasticd.agent.core.faults import Quarantine
from elasticd.agent.core.settings import Settings

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 75


class JobState(str, Enum):
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    RECOVERING = "recovering"
    PAUSED = "paused"
    STOPPED = "stopped"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class Halt(str, Enum):
    """Why a generation was halted, which decides how long its workers get to exit."""

    PLANNED = "planned"
    FAULT = "fault"
    HANG = "hang"


@dataclass(frozen=True)
class Verdict:
    state: JobState
    exit_status: int
    reason: str
    last_step: int | None = None  # that a rank completed, if the script reports steps
    lost_steps: int = 0  # completed steps that the end of the job is known to have discarded


@dataclass(frozen=True)
class OperatorCommand:
    """A stop, pause or restart. Without `force`, it must not lose a completed step."""

    verb: str
    reason: str
    force: bool = False


@dataclass(frozen=True)
class Peer:
    name: str
    address: str  # HOST:PORT, at which other agents reach it
    instance: str  # new each time that its agent starts
    wanted_seat: int | None = None

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]


@dataclass(frozen=True)
class Member:
    peer: Peer
    seat: int | None = None  # the node rank that it has, or last had
    active: bool = False  # in the newest generation
    lost: str | None = None
    losses: int = 0
    quarantine: Quarantine | None = None
    strikes: tuple[float, ...] = ()  # when it was last blamed
    alarms_heard: int = 0
    draining: str | None = None  # why it is to leave


@dataclass(frozen=True)
class Electorate:
    names: tuple[str, ...]
    chair: str  # breaks a tie

    def is_quorum(self, present: Collection[str]) -> bool:
        """Any two quorums share a node."""
        twice = 2 * sum(name in present for name in self.names)
        has_chair = self.chair in present and self.chair in self.names
        return twice > len(self.names) or (twice == len(self.names) and has_chair)


@dataclass(frozen=True)
class Lessons:
    """What the job has shown of itself, in all its generations."""

    has_progressed: bool = False
    has_steps: bool = False
    can_resume: bool = False  # it has a Checkpointer, a Progress, @restartable or a resume rule
    has_saved: bool = False  # a checkpoint of the trainer's own, as it says
    longest_pause_s: float = 0.0  # that it came back from
    place: str | None = None  # of the last hang
    verdicts: int = 0  # in a row at that place
    cursed: tuple[int, ...] = ()  # ranks whose fault has followed them to another node
    directories: tuple[DirectoryHistory, ...] = ()


@dataclass(frozen=True)
class Resume:
    """A checkpoint that another trainer has made in this run."""

    path: str
    step: int | None
    at: float
    world_size: int | None = None  # the only one that it fits


@dataclass(frozen=True)
class Job:
    run: str  # tells this run from earlier ones under the same id
    generation: int = 0  # the newest that was formed; the first is 1
    restarts: int = -1  # generations of this run, less the first
    live: bool = False  # the generation's workers should be running
    halt: Halt = Halt.FAULT  # why not
    # These name their generation, since a node may first hear of them once the next has formed.
    culprits: tuple[int, tuple[int, ...]] = (0, ())  # with the ranks that had the fault
    afresh_after: int = 0  # none of its workers may keep its process
    winding_down: str | None = None  # why they are to stop, at a step that they agree on
    paused: bool = False
    command: OperatorCommand | None = None  # until the next generation starts
    size: int = 0  # in nodes
    master: str = ""  # HOST:PORT of the workers' store
    state: JobState = JobState.STARTING
    reason: str = "starting"
    budget: Budget = field(default_factory=Budget)
    lessons: Lessons = Lessons()
    suspect: str | None = None  # what may turn out to be a hang
    examination: int = 0  # rises when every node is to save its workers' stacks
    resumed_from: int | None = None
    restored_from: str | None = None  # the farthest tier that a rank read
    durable_step: int | None = None
    resume: Resume | None = None
    saved_at: float | None = None
    save_problem: str | None = None
    last_rescue: str | None = None  # the staging folder of the last one whose outcome is recorded
    ending: Verdict | None = None  # the verdict, while the last snapshot is being saved
    verdict: Verdict | None = None

    @property
    def started(self) -> bool:
        return self.restarts >= 0

    @property
    def is_stop_requested(self) -> bool:
        return self.command is not None and self.command.verb == "stop"

    def may_restart(self, settings: Settings) -> bool:
        """A script that cannot resume would start from step 0, and overwrite its checkpoints."""
        can_resume = self.lessons.can_resume or self.lessons.has_steps
        is_ordered = self.command is not None and self.command.verb in ("restart", "pause")
        return can_resume or is_ordered or settings.max_restarts is not None


@dataclass(frozen=True)
class Entry:
    """For every node's journal."""

    number: int
    time: float
    type: str
    generation: int
    details: dict[str, Any]


@dataclass(frozen=True, order=True)
class Stamp:
    """A record's place in the order of all records."""

    lineage: str  # a new one begins with each run, and when a majority is overridden
    epoch: int  # a new one begins with each leader
    serial: int


@dataclass(frozen=True)
class Record:
    stamp: Stamp
    leader: Peer
    settings: Settings
    job: Job
    voters: Electorate
    former: Electorate | None = None  # set in the record that changes the voters
    members: tuple[Member, ...] = ()
    entries: tuple[Entry, ...] = ()  # the last few

    @cached_property
    def by_name(self) -> dict[str, Member]:
        return {member.peer.name: member for member in self.members}

    @property
    def is_vacant(self) -> bool:
        """The leader has written itself out of the job."""
        return self.voters.chair == self.leader.name and self.leader.name not in self.voters.names

    def member(self, peer: Peer) -> Member | None:
        """Only if this very instance is a member, and is not lost."""
        found = self.by_name.get(peer.name)
        return found if found and found.peer == peer and not found.lost else None

    def electorates(self, committed: bool) -> list[Electorate]:
        """Until a change of the voters is known to be committed, both old and new must agree."""
        return [self.voters] if committed or self.former is None else [self.voters, self.former]


def next_lineage(after: Record | None, me: Peer) -> str:
    number = int(after.stamp.lineage.partition("-")[0]) if after else 0
    return f"{number + 1:06d}-{me.instance}"


def found(me: Peer, settings: Settings, after: Record | None) -> Record:
    """A new run. Its generations go on counting, so that no number is used twice."""
    stamp = Stamp(next_lineage(after, me), 1, 1)
    # One agent may found two: the others can stop the first without it.
    job = Job(stamp.lineage.replace("-", "_"), generation=after.job.generation if after else 0)
    if after and after.job.state is not JobState.SUCCEEDED:  # this run continues that one's work
        directories = directory_history.for_next_run(after.job.lessons.directories)
        job = replace(job, lessons=Lessons(directories=directories))
    return Record(stamp, me, settings, job, Electorate((me.name,), me.name))


def closed(record: Record) -> Record:
    """A stored record whose run is not to be taken up again."""
    verdict = record.job.verdict or Verdict(JobState.STOPPED, EXIT_STOPPED, "abandoned")
    return replace(record, job=replace(record.job, verdict=verdict, live=False))


def supersedes(new: Record, old: Record, new_is_led: bool, old_is_led: bool) -> bool:
    """Of two records from different lineages, should a node leave the old one for the new?"""
    ours, theirs = old.job, new.job
    ahead = (theirs.generation, new.stamp) > (ours.generation, old.stamp)
    if theirs.run == ours.run:
        return ahead
    if ours.verdict:
        return ahead or (new_is_led and not theirs.verdict)
    if theirs.verdict:
        return False
    if new_is_led:
        return ahead or (theirs.started and not old_is_led)
    # A node without a memory may found a run, not knowing of the real one. But what a node
    # remembers of some dead job never unseats a run that has begun to train.
    return not ours.started and theirs.generation > ours.generation
