"""What each node reports about the snapshots in its memory, and the plan that the leader sends."""

from collections.abc import Sequence

from msgspec import Struct, field

# Pairs of a node and the ranks whose replicas it writes, because their own node has gone.
SubstituteWriters = tuple[tuple[str, tuple[int, ...]], ...]


class SnapshotKey(Struct, frozen=True, order=True):
    """Identifies one snapshot of the job, which has one shard for each rank."""

    generation: int
    checkpointer_index: int = field(name="serial")  # numbers the generation's Checkpointers
    step: int
    final: bool  # taken when the Checkpointer closed, so the step may have another snapshot
    directory: str
    world_size: int


class CheckpointerInfo(Struct, frozen=True):
    """One Checkpointer of one generation, as rank 0 describes it."""

    generation: int
    index: int
    revision: int  # rises with each new description
    directory: str
    staging_dir: str | None  # None while the directory is not responding
    keep: int
    save_interval_s: float | None  # 0 for automatic, None for no timed saves
    start_step: int | None  # the step that it resumed from; None until the restore has finished
    disk_step: int | None  # the newest step on disk at that time
    staging_error: str | None = None  # why there is no staging directory
    # The snapshots are those of a trainer that writes its own checkpoints. They are saved only when
    # training stops, and no problem with them may end the job.
    is_external: bool = False
    external_step: int | None = None  # the last step that the trainer has saved itself

    @property
    def sort_key(self) -> tuple[int, int, int]:
        return self.generation, self.index, self.revision

    def is_same_checkpointer(self, other: "CheckpointerInfo") -> bool:
        return (other.generation, other.index) == (self.generation, self.index)

    def owns(self, key: SnapshotKey) -> bool:
        return (key.generation, key.checkpointer_index) == (self.generation, self.index)

    def has_abandoned(self, key: SnapshotKey) -> bool:
        """Returns whether the snapshot is an earlier Checkpointer's, beyond `start_step`."""
        is_earlier = key.directory == self.directory and not self.owns(key)
        return is_earlier and self.start_step is not None and key.step > self.start_step


class HeldSnapshot(Struct, frozen=True):
    """The shards of one snapshot that a node holds."""

    key: SnapshotKey
    ranks: tuple[int, ...]
    own_ranks: tuple[int, ...]  # the shards that are not replicas
    is_due_for_save: bool


class RejectedShard(Struct, frozen=True):
    """A shard that the agent discarded because it was unreadable, or its weights not finite."""

    key: SnapshotKey
    rank: int
    reason: str


class RequestResult(Struct, frozen=True):
    """One node's result for a request to replicate or save."""

    request_id: int
    error: str = ""
    did_commit: bool = False  # this node's shard was the last, and completed the checkpoint
    is_directory_missing: bool = False  # the directory has been removed or unmounted


class SnapshotVotes(Struct, frozen=True):
    """What a set of ranks proposes as the next periodic snapshot."""

    earliest: SnapshotKey
    latest: SnapshotKey
    are_all_ready: bool  # each has a free buffer for the snapshot that it proposes


def combine_votes(votes: Sequence[SnapshotVotes | None]) -> SnapshotVotes | None:
    """Returns the votes of all the sets together, or None unless every set has voted."""
    cast = [one for one in votes if one]
    if not cast or len(cast) < len(votes):
        return None
    return SnapshotVotes(
        earliest=min(one.earliest for one in cast),
        latest=max(one.latest for one in cast),
        are_all_ready=all(one.are_all_ready for one in cast),
    )


class SnapshotReport(Struct, frozen=True):
    """One node's report to the leader."""

    held: tuple[HeldSnapshot, ...] = ()
    checkpointer: CheckpointerInfo | None = None  # the newest that the node knows of
    is_open: bool = False  # every local rank has an open `Checkpointer` or `Progress`
    is_checksumming: bool = False  # the ranks have gone, and a last shard is not yet in `held`
    # Every local rank has taken or skipped all snapshots up to this one.
    last_reported_key: SnapshotKey | None = None
    buffers_per_rank: int | None = None  # of the rank that has the fewest
    buffer_bytes: int = 0  # of all buffers that the local ranks fill
    can_replicate: bool = True
    snapshot_every: int = 1  # the steps between snapshots that the local ranks ask for
    checksum_s: float = 0.0  # how long the checksums of a recent shard took
    votes: SnapshotVotes | None = None  # of all local ranks
    # A barrier's request id, and the highest step that a local rank has passed.
    barrier_reached: tuple[int, int] | None = None
    is_ready_to_stop: bool = False
    replicate_result: RequestResult | None = None
    save_result: RequestResult | None = None
    rescue_result: RequestResult | None = None
    last_commit: tuple[str, int] | None = None  # the staging directory and the step
    rejected_shard: RejectedShard | None = None  # the latest
    non_finite_shard: RejectedShard | None = None  # the first of its generation
    off_reason: str | None = None  # why a local rank of an external trainer takes no snapshots


class BarrierRequest(Struct, frozen=True):
    """Asks all ranks to snapshot the same step.

    While `step` is None, each rank reports its last step and waits for the leader to choose one.
    """

    request_id: int
    is_for_stop: bool  # after the snapshot, the ranks wait to be stopped
    step: int | None = None
    # The grace period is too short for the trainer's own save, so the ranks only take a snapshot.
    skips_external_save: bool = False


class ReplicateRequest(Struct, frozen=True):
    """Asks each node to send its shards of a snapshot to its replica peer."""

    request_id: int
    key: SnapshotKey
    leaving_nodes: tuple[str, ...]


class SaveRequest(Struct, frozen=True):
    """Asks each node to write its own ranks' shards of a snapshot to disk."""

    request_id: int
    key: SnapshotKey
    staging_dir: str
    keep: int
    substitute_writers: SubstituteWriters


class SaveFailure(Struct, frozen=True):
    """Why a snapshot is not on disk."""

    key: SnapshotKey
    reason: str
    attempts: int  # consecutive failures for this snapshot
    is_permanent: bool = False
    is_directory_missing: bool = False  # the directory has been removed or unmounted


class RescueRequest(Struct, frozen=True):
    """Asks for the newest snapshot to be saved in another directory."""

    directory: str
    staging_dir: str  # inside `directory`, created by the requesting node
    min_step: int  # while the job is training, the rescue waits for a snapshot of this step
    is_automatic: bool


class RescueResult(Struct, frozen=True):
    request: RescueRequest
    key: SnapshotKey | None  # of the snapshot that was saved
    error: str = ""


class SnapshotPlan(Struct, frozen=True):
    """The leader's instructions to all nodes. Each plan replaces the previous one."""

    checkpointer: CheckpointerInfo | None = None
    newest_complete: SnapshotKey | None = None
    newest_replicated: SnapshotKey | None = None  # stays complete if any one node is lost
    retained: tuple[SnapshotKey, ...] = ()
    drop_up_to: SnapshotKey | None = None  # drop all snapshots up to this one, except `retained`
    snapshot_every: int | None = None  # 0: take a snapshot only for a checkpoint
    checksum_s: float = 0.0  # the longest of any node
    votes: SnapshotVotes | None = None  # of all ranks
    agreed: SnapshotKey | None = None  # the last periodic snapshot for which all ranks were ready
    barrier: BarrierRequest | None = None
    replicate: ReplicateRequest | None = None
    save: SaveRequest | None = None
    durable_step: int | None = None
    save_failure: SaveFailure | None = None
    # The step last chosen for a barrier. A rank may learn it only after the next barrier began.
    last_barrier_step: int | None = None
    rescue: SaveRequest | None = None
    rescue_result: RescueResult | None = None
    wants_automatic_rescue: bool = False  # the leader's node should request a rescue
    is_ready_to_stop: bool = False  # every rank waits at the barrier of a stop
    off_reason: str | None = None  # why an external trainer's snapshots have been turned off

    def should_drop(self, key: SnapshotKey) -> bool:
        return self.drop_up_to is not None and key <= self.drop_up_to and key not in self.retained

    def should_drop_replica(self, key: SnapshotKey) -> bool:
        """Returns True if `should_drop` does, or once a later snapshot has been replicated.

        The older snapshot is then retained only to be saved, which needs no replica unless a
        node has gone.
        """
        if self.should_drop(key):
            return True
        if self.drop_up_to is None or self.newest_replicated is None:
            return False
        saves = filter(None, (self.save, self.rescue))
        is_needed_for_save = any(save.key == key and save.substitute_writers for save in saves)
        return key < self.newest_replicated and not is_needed_for_save
