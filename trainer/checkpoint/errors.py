"""The exceptions of the checkpoint package."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or restored, and restarting the script would not help.

    The message names the cause and the fix. Under elasticd, if this error leaves a `Checkpointer`'s
    `with` block, the job fails without a restart.
    """


class IncompatibleStateError(CheckpointError):
    """The saved state cannot be restored into the live objects. Nothing has been changed."""


class CorruptCheckpoint(Exception):
    """A checkpoint or snapshot differs from what was written. An older one may be intact."""


class ReplicaMismatchError(CheckpointError):
    """Tensors that were saved once for several ranks have diverged between those ranks."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the replicas of {name!r} have diverged between ranks, so saving one rank's copy "
            "would lose the others. If they are meant to differ, wrap the object in "
            "elasticd.trainer.PerRank"
        )
