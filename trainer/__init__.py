"""What training code imports. All of it also works under plain torchrun and plain python."""

from elasticd.trainer.checkpoint.checkpointer import Checkpointer
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load import load
from elasticd.trainer.checkpoint.omissions import leave_out
from elasticd.trainer.checkpoint.options import Interchangeable, PerRank, Replicated
from elasticd.trainer.link import generation, give_up
from elasticd.trainer.phases import phase
from elasticd.trainer.progress import Progress
from elasticd.trainer.restart.restartable import restartable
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
