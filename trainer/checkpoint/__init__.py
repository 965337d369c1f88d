"""Saves training state to in-memory snapshots and DCP checkpoints, and restores it.

checkpointer         `Checkpointer`, the public entry point
checkpointer_group   keeps several open Checkpointers at one step
directory            takes over a Checkpointer's directory, and restores from it
digest               a digest of a tensor that is computed on the tensor's device
exit_hook            saves when the interpreter exits
tool                 the process behind `elasticctl checkpoints`
snapshot_client      a Checkpointer's connection to its agent
snapshot_format      the layout of a snapshot in a buffer
stager               copies the live tensors into a buffer

save/                when to take a snapshot, and what each rank puts into it
storage/             writes snapshots to disk. storage/commit.py commits a checkpoint
load/                restores from memory or disk, at any world size
gpu/                 the CUDA calls, pinned buffers, and copies that overlap training
state/               converts the user's objects to state dicts and back
sharding/            how each tensor is sharded or replicated across ranks
"""
