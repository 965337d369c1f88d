"""Converts the user's modules, optimizers and other objects to state dicts and back.

state_dict       the entry point: the objects given to a Checkpointer, and the global RNGs
modules          the state of an nn.Module
optimizers       the state of an optimizer
plain_values     the state of a container, tensor or RNG
wrappers         `Replicated`, `PerRank`, `Interchangeable` and `TrainableOnly`
frozen/          leaves out the frozen weights that a restart builds again
tree             walks a nested state dict
subclasses       takes apart a tensor subclass, such as quantized optimizer state
leaf_codec       serializes the leaves that are not dense tensors
omissions        detects training state that no Checkpointer saves
step_tracker     detects an optimizer step that `step_done` has not reported
optimizer_hook   the global hook that observes optimizer steps
reachable        finds the objects that a user's own class refers to
"""
