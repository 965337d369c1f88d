"""Determines how each tensor is sharded or replicated across ranks.

replication      which ranks hold equal copies of a tensor, so that one of them can save it
dtensor_layout   which regions of a DTensor are in this rank's shard
ddp              which parameters DDP keeps equal
tensor_roles     which tensors are weights, and which are buffers or other data
"""
