"""The record: everything that holds for the job as a whole. Only the leader changes it."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from msgspec import Struct, field

from elasticd.agent.core.model import directory_history, replace
from elasticd.agent.core.model.faults import Quarantine
from elasticd.agent.core.model.job import (
    EXIT_STOPPED,
    Job,
    JobHistory,
    JobResult,
    JobState,
)
from elasticd.agent.core.model.settings import JobSettings


class Peer(Struct, frozen=True):
    name: str
    address: str  # HOST:PORT, at which other agents reach it
    instance: str  # new each time that its agent starts
    requested_node_rank: int | None = field(name="wanted_seat", default=None)

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]


class ClusterMember(Struct, frozen=True):
    peer: Peer
    node_rank: int | None = field(
        name="seat", default=None
    )  # the node rank that it has, or last had
    active: bool = False  # in the newest generation
    lost_reason: str | None = field(name="lost", default=None)
    loss_count: int = field(name="losses", default=0)
    quarantine: Quarantine | None = None
    failure_times: tuple[float, ...] = field(name="strikes", default=())  # when it was last blamed
    last_finding_number: int = field(name="alarms_heard", default=0)
    drain_reason: str | None = field(name="draining", default=None)  # why it is to leave


class VoterSet(Struct, frozen=True):
    names: tuple[str, ...]
    tie_breaker: str = field(name="chair")  # breaks a tie

    def is_quorum(self, present: Collection[str]) -> bool:
        """Any two quorums share a node."""
        twice = 2 * sum(name in present for name in self.names)
        has_chair = self.tie_breaker in present and self.tie_breaker in self.names
        return twice > len(self.names) or (twice == len(self.names) and has_chair)


class JobEvent(Struct, frozen=True):
    """For every node's journal."""

    number: int
    time: float
    type: str
    generation: int
    details: dict[str, Any]


class StateVersion(Struct, frozen=True, order=True):
    """A record's place in the order of all records."""

    cluster_id: str = field(
        name="lineage"
    )  # a new one begins with each run, and when a majority is overridden
    term: int = field(name="epoch")  # a new one begins with each leader
    index: int = field(name="serial")


class ClusterState(Struct, frozen=True, dict=True):
    version: StateVersion = field(name="stamp")
    leader: Peer
    settings: JobSettings
    job: Job
    voters: VoterSet
    former_voters: VoterSet | None = field(
        name="former", default=None
    )  # set in the record that changes the voters
    members: tuple[ClusterMember, ...] = ()
    events: tuple[JobEvent, ...] = field(name="entries", default=())  # the last few

    @cached_property
    def members_by_name(self) -> dict[str, ClusterMember]:
        return {member.peer.name: member for member in self.members}

    @property
    def has_leader_left(self) -> bool:
        """The leader has written itself out of the job."""
        return (
            self.voters.tie_breaker == self.leader.name
            and self.leader.name not in self.voters.names
        )

    def find_member(self, peer: Peer) -> ClusterMember | None:
        """Only if this very instance is a member, and is not lost."""
        found = self.members_by_name.get(peer.name)
        return found if found and found.peer == peer and not found.lost_reason else None

    def required_voter_sets(self, committed: bool) -> list[VoterSet]:
        """Until a change of the voters is known to be committed, both old and new must agree."""
        return (
            [self.voters]
            if committed or self.former_voters is None
            else [self.voters, self.former_voters]
        )


def next_cluster_id(after: ClusterState | None, me: Peer) -> str:
    number = int(after.version.cluster_id.partition("-")[0]) if after else 0
    return f"{number + 1:06d}-{me.instance}"


def create_run(me: Peer, settings: JobSettings, after: ClusterState | None) -> ClusterState:
    """A new run. Its generations go on counting, so that no number is used twice."""
    stamp = StateVersion(next_cluster_id(after, me), 1, 1)
    # One agent may found two: the others can stop the first without it.
    job = Job(stamp.cluster_id.replace("-", "_"), generation=after.job.generation if after else 0)
    if after and after.job.state is not JobState.SUCCEEDED:  # this run continues that one's work
        directories = directory_history.for_next_run(after.job.history.directories)
        job = replace(job, history=JobHistory(directories=directories))
    return ClusterState(stamp, me, settings, job, VoterSet((me.name,), me.name))


def abandon_run(record: ClusterState) -> ClusterState:
    """A stored record whose run is not to be taken up again."""
    verdict = record.job.result or JobResult(JobState.STOPPED, EXIT_STOPPED, "abandoned")
    return replace(record, job=replace(record.job, result=verdict, live=False))


def supersedes(new: ClusterState, old: ClusterState, new_is_led: bool, old_is_led: bool) -> bool:
    """Of two records from different lineages, should a node leave the old one for the new?"""
    ours, theirs = old.job, new.job
    ahead = (theirs.generation, new.version) > (ours.generation, old.version)
    if theirs.run_id == ours.run_id:
        return ahead
    if ours.result:
        return ahead or (new_is_led and not theirs.result)
    if theirs.result:
        return False
    if new_is_led:
        return ahead or (theirs.has_started and not old_is_led)
    # A node without a memory may found a run, not knowing of the real one. But what a node
    # remembers of some dead job never unseats a run that has begun to train.
    return not ours.has_started and theirs.generation > ours.generation


class PersistentState(Struct, frozen=True):
    """What an agent keeps on disk."""

    cluster_state: ClusterState | None = field(name="record", default=None)
    committed: bool = False
    current_term: int = field(name="promised", default=0)  # it follows no leader of a lower epoch
    last_logged_event: int = field(
        name="noted", default=0
    )  # the number of the last entry in its journal
    quarantine: Quarantine | None = None
