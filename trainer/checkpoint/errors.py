class CheckpointError(RuntimeError):
    """Checkpoints cannot be written or restored, and running the script again will not help."""


class Damaged(Exception):
    """One checkpoint is not as it was written. An older one may be."""
