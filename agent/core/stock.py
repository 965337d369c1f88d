"""What nodes report of the snapshots in their memory, and what the leader answers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Key:
    """Names one snapshot of the whole job. Each rank has a part of it."""

    generation: int
    serial: int  # counts the generation's Checkpointers
    step: int
    final: bool  # taken at the end of the block, perhaps of a step that has one already
    directory: str
    world_size: int


@dataclass(frozen=True)
class Series:
    """One Checkpointer of one generation, as its first rank describes it."""

    generation: int
    serial: int
    revision: int
    directory: str
    staging: str | None  # None while the directory does not answer
    keep: int
    period_s: float | None  # between checkpoints; 0 for automatic
    start: int | None  # the step that it resumed from; None until it has
    disk_step: int | None  # the newest that was on disk then
    problem: str | None = None  # why there is no staging folder

    @property
    def age(self) -> tuple[int, int, int]:
        return self.generation, self.serial, self.revision

    def has(self, key: Key) -> bool:
        return (key.generation, key.serial) == (self.generation, self.serial)

    def has_left(self, key: Key) -> bool:
        """Is that an earlier generation's, from beyond the step that this one resumed from?"""
        is_earlier = key.directory == self.directory and not self.has(key)
        return is_earlier and self.start is not None and key.step > self.start


@dataclass(frozen=True)
class Held:
    key: Key
    ranks: tuple[int, ...]
    own: tuple[int, ...]  # those that it has from the rank itself
    due: bool  # it is meant for the disk


@dataclass(frozen=True)
class Outcome:
    """Of a node's share in an order."""

    token: int
    error: str = ""
    committed: bool = False  # this node's shard was the last, and completed the checkpoint
    is_missing: bool = False  # the directory has been removed or unmounted


@dataclass(frozen=True)
class Stock:
    held: tuple[Held, ...] = ()
    series: Series | None = None  # the newest that it knows of
    is_open: bool = False  # all its ranks have a Checkpointer
    is_sealing: bool = False
    seen: Key | None = None  # none of its ranks will add a part up to this one
    slots: int | None = None  # of the rank that has the fewest
    replicates: bool = True
    every: int = 1  # steps between snapshots, as its ranks can afford or were told
    holding: tuple[int, int] | None = None  # a call's token, and the last step that a rank passed
    is_parked: bool = False
    copied: Outcome | None = None
    written: Outcome | None = None
    rescued: Outcome | None = None
    committed: tuple[str, int] | None = None  # through which staging folder, and which step
    refused: tuple[Key, str] | None = None  # the last part that it would not take, and why
    not_finite: tuple[Key, int] | None = (
        None  # the first such snapshot of a generation, and its rank
    )


@dataclass(frozen=True)
class Call:
    """For a snapshot at one step. Until that is named, ranks hold, and say how far they are."""

    token: int
    stop: bool  # they park after it
    step: int | None = None


@dataclass(frozen=True)
class Copy:
    """Each node sends its parts to its partner."""

    token: int
    key: Key
    leavers: tuple[str, ...]


@dataclass(frozen=True)
class Save:
    token: int
    key: Key
    staging: str
    keep: int
    # Who writes which ranks' parts, where that is not the node that has them from the rank itself.
    stand_ins: tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Setback:
    """Why a snapshot is not on disk."""

    key: Key
    reason: str
    tries: int  # in a row
    final: bool = False
    is_missing: bool = False  # the directory has been removed or unmounted


@dataclass(frozen=True)
class RescueRequest:
    """Asks for the newest snapshot to be saved in another directory."""

    directory: str
    staging: str  # a folder in that directory, which the requesting node has made
    min_step: int  # while the job is training, an older snapshot is not good enough
    is_automatic: bool


@dataclass(frozen=True)
class RescueResult:
    request: RescueRequest
    key: Key | None  # of the snapshot that was saved
    error: str = ""


@dataclass(frozen=True)
class Directive:
    series: Series | None = None
    newest: Key | None = None  # that is whole
    safe: Key | None = None  # that is whole without any one node
    keep: tuple[Key, ...] = ()
    settled: Key | None = None  # what is not kept, up to this one, is to be dropped
    every: int | None = None  # 0 for no snapshots but those that go to disk
    call: Call | None = None
    copy: Copy | None = None
    save: Save | None = None
    durable_step: int | None = None
    setback: Setback | None = None
    # The step that the last named call had. A rank may hear of it only after a later call began.
    called_step: int | None = None
    rescue: Save | None = None
    rescue_result: RescueResult | None = None
    wants_automatic_rescue: bool = False  # the leader's node is to request one

    def drops(self, key: Key) -> bool:
        return self.settled is not None and key <= self.settled and key not in self.keep

    def drops_replica(self, key: Key) -> bool:
        """A later step is safe, so this one is kept only to be saved, by its own node."""
        saves = filter(None, (self.save, self.rescue))
        is_only_copy = any(save.key == key and save.stand_ins for save in saves)
        is_outdated = self.settled and self.safe and key < self.safe and not is_only_copy
        return bool(is_outdated) or self.drops(key)


class Census:
    """Which nodes have which parts."""

    def __init__(self, stocks: Mapping[str, Stock]) -> None:
        self.holders: dict[Key, dict[str, tuple[int, ...]]] = defaultdict(dict)
        self.homes: dict[Key, dict[str, tuple[int, ...]]] = defaultdict(dict)
        self.due: set[Key] = set()
        for name, stock in stocks.items():
            for held in stock.held:
                self.holders[held.key][name] = held.ranks
                if held.own:
                    self.homes[held.key][name] = held.own
                if held.due:
                    self.due.add(held.key)

    def writers(self, key: Key) -> tuple[set[str], tuple[tuple[str, tuple[int, ...]], ...]]:
        """Returns the nodes that are to write a snapshot, and the replicas that each must write."""
        homes = self.homes.get(key, {})
        taken = {rank for ranks in homes.values() for rank in ranks}
        stand_ins = {}
        for name, ranks in self.holders[key].items():
            if replicas := tuple(rank for rank in ranks if rank not in taken):
                stand_ins[name] = replicas
                taken.update(replicas)
        return {*homes, *stand_ins}, tuple(stand_ins.items())

    def copies(self, key: Key, without: Collection[str] = ()) -> int:
        """Of the part that has the fewest."""
        holders = self.holders.get(key, {})
        counts = Counter(rank for name in holders if name not in without for rank in holders[name])
        return min(counts.values()) if len(counts) == key.world_size else 0
