class CheckpointError(RuntimeError):
    """Checkpoints cannot be written or restored, and running the script again will not help."""


class CorruptCheckpoint(Exception):
    """One checkpoint is not as it was written. An older one may be."""


class ReplicaMismatchError(CheckpointError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"the replicas of {name!r} have come to differ between ranks, and one rank's copy "
            "cannot stand for all. If the script means them to differ, wrap it in "
            "elasticd.trainer.PerRank"
        )
