"""What nodes report of the snapshots in their memory, and what the leader answers."""

from msgspec import Struct, field


class SnapshotKey(Struct, frozen=True, order=True):
    """Names one snapshot of the whole job. Each rank has a part of it."""

    generation: int
    checkpointer_index: int = field(name="serial")  # counts the generation's Checkpointers
    step: int
    final: bool  # taken at the end of the block, perhaps of a step that has one already
    directory: str
    world_size: int


class CheckpointerInfo(Struct, frozen=True):
    """One Checkpointer of one generation, as its first rank describes it."""

    generation: int
    index: int
    revision: int
    directory: str
    staging_dir: str | None  # None while the directory does not answer
    keep: int
    save_interval_s: float | None  # between checkpoints; 0 for automatic
    start_step: int | None  # the step that it resumed from; None until it has
    disk_step: int | None  # the newest that was on disk then
    staging_error: str | None = None  # why there is no staging folder

    @property
    def sort_key(self) -> tuple[int, int, int]:
        return self.generation, self.index, self.revision

    def owns(self, key: SnapshotKey) -> bool:
        return (key.generation, key.checkpointer_index) == (self.generation, self.index)

    def has_abandoned(self, key: SnapshotKey) -> bool:
        """Is that an earlier generation's, from beyond the step that this one resumed from?"""
        is_earlier = key.directory == self.directory and not self.owns(key)
        return is_earlier and self.start_step is not None and key.step > self.start_step


class HeldSnapshot(Struct, frozen=True):
    key: SnapshotKey
    ranks: tuple[int, ...]
    own_ranks: tuple[int, ...]  # those that it has from the rank itself
    is_due_for_save: bool  # it is meant for the disk


class RequestResult(Struct, frozen=True):
    """Of a node's share in an order."""

    request_id: int
    error: str = ""
    did_commit: bool = False  # this node's shard was the last, and completed the checkpoint
    is_directory_missing: bool = False  # the directory has been removed or unmounted


class SnapshotReport(Struct, frozen=True):
    held: tuple[HeldSnapshot, ...] = ()
    checkpointer: CheckpointerInfo | None = None  # the newest that it knows of
    is_open: bool = False  # all its ranks have a Checkpointer
    is_checksumming: bool = False
    last_reported_key: SnapshotKey | None = None  # none of its ranks will add a part up to this one
    buffers_per_rank: int | None = None  # of the rank that has the fewest
    can_replicate: bool = True
    snapshot_every: int = 1  # steps between snapshots, as its ranks can afford or were told
    barrier_reached: tuple[int, int] | None = (
        None  # a call's token, and the last step that a rank passed
    )
    is_ready_to_stop: bool = False
    replicate_result: RequestResult | None = None
    save_result: RequestResult | None = None
    rescue_result: RequestResult | None = None
    last_commit: tuple[str, int] | None = None  # through which staging folder, and which step
    rejected_shard: tuple[SnapshotKey, str] | None = (
        None  # the last part that it would not take, and why
    )
    first_non_finite: tuple[SnapshotKey, int] | None = (
        None  # the first such snapshot of a generation, and its rank
    )


class BarrierRequest(Struct, frozen=True):
    """For a snapshot at one step. Until that is named, ranks hold, and say how far they are."""

    request_id: int
    is_for_stop: bool  # they park after it
    step: int | None = None


class ReplicateRequest(Struct, frozen=True):
    """Each node sends its parts to its partner."""

    request_id: int
    key: SnapshotKey
    leaving_nodes: tuple[str, ...]


class SaveRequest(Struct, frozen=True):
    request_id: int
    key: SnapshotKey
    staging_dir: str
    keep: int
    # Who writes which ranks' parts, where that is not the node that has them from the rank itself.
    substitute_writers: tuple[tuple[str, tuple[int, ...]], ...]


class SaveFailure(Struct, frozen=True):
    """Why a snapshot is not on disk."""

    key: SnapshotKey
    reason: str
    attempts: int  # in a row
    is_permanent: bool = False
    is_directory_missing: bool = False  # the directory has been removed or unmounted


class RescueRequest(Struct, frozen=True):
    """Asks for the newest snapshot to be saved in another directory."""

    directory: str
    staging_dir: str  # a folder in that directory, which the requesting node has made
    min_step: int  # while the job is training, an older snapshot is not good enough
    is_automatic: bool


class RescueResult(Struct, frozen=True):
    request: RescueRequest
    key: SnapshotKey | None  # of the snapshot that was saved
    error: str = ""


class SnapshotPlan(Struct, frozen=True):
    checkpointer: CheckpointerInfo | None = None
    newest_complete: SnapshotKey | None = None  # that is whole
    newest_replicated: SnapshotKey | None = None  # that is whole without any one node
    retained: tuple[SnapshotKey, ...] = ()
    drop_up_to: SnapshotKey | None = None  # what is not kept, up to this one, is to be dropped
    snapshot_every: int | None = None  # 0 for no snapshots but those that go to disk
    barrier: BarrierRequest | None = None
    replicate: ReplicateRequest | None = None
    save: SaveRequest | None = None
    durable_step: int | None = None
    save_failure: SaveFailure | None = None
    # The step that the last named call had. A rank may hear of it only after a later call began.
    last_barrier_step: int | None = None
    rescue: SaveRequest | None = None
    rescue_result: RescueResult | None = None
    wants_automatic_rescue: bool = False  # the leader's node is to request one

    def should_drop(self, key: SnapshotKey) -> bool:
        return self.drop_up_to is not None and key <= self.drop_up_to and key not in self.retained

    def should_drop_replica(self, key: SnapshotKey) -> bool:
        """A later step is safe, so this one is kept only to be saved, by its own node."""
        saves = filter(None, (self.save, self.rescue))
        is_only_copy = any(save.key == key and save.substitute_writers for save in saves)
        is_outdated = (
            self.drop_up_to
            and self.newest_replicated
            and key < self.newest_replicated
            and not is_only_copy
        )
        return bool(is_outdated) or self.should_drop(key)
