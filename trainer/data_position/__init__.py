"""Records where a `DataLoader` is in its epoch, and continues from there after a restore.

position     the entry point: `DataPosition`, a value for a Checkpointer's state
prepared     the loaders that Accelerate has prepared, which wrap a `DataLoader` and read ahead
tracker      starts the epochs of a `DataLoader`, and resumes a saved one
iterator     what `iter(loader)` returns
epoch        records one epoch, or repeats a part of it
saved        the stored format
stateful     what differs for loaders and streams that have their own `state_dict`
workers      reports and restores the generators of a loader's worker processes
generators   finds, reads and sets the generators and epoch counters that decide the batches
hooks        changes a loader in place, so that its iteration is recorded
"""

from elasticd.trainer.data_position.position import DataPosition, is_data_loader, unsupported_reason

__all__ = ["DataPosition", "is_data_loader", "unsupported_reason"]
