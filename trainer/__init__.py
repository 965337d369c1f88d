"""What training code imports. All of it also works under plain torchrun and plain python."""

from elasticd.trainer.checkpoint.checkpointer import Checkpointer
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load.api import load
from elasticd.trainer.checkpoint.state.omissions import leave_out
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable, PerRank, Replicated
from elasticd.trainer.client.connection import generation, give_up
from elasticd.trainer.client.phases import phase
from elasticd.trainer.client.progress import Progress
from elasticd.trainer.inprocess.wrapper import restartable
from elasticd.trainer.sampler import ElasticSampler
from elasticd.trainer.torch_private import Unplanned

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "ElasticSampler",
    "Interchangeable",
    "PerRank",
    "Progress",
    "Replicated",
    "Unplanned",
    "generation",
    "give_up",
    "leave_out",
    "load",
    "phase",
    "restartable",
]
