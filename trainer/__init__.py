"""The library that training code imports. It also works under torchrun and plain python.

checkpoint/      `Checkpointer` and `load`
client/          `phase`, `Progress`, `generation` and `give_up`, which talk to the agent
data_position/   resumes a `DataLoader` that is in the state
inprocess/       `restartable`
sampler          `ElasticSampler`
dpo/             the built-in DPO trainer
"""

import importlib
from typing import TYPE_CHECKING

from elasticd.trainer.checkpoint import exit_hook  # noqa: F401  (the import installs the hook)
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.state.wrappers import (
    Interchangeable,
    PerRank,
    Replicated,
    TrainableOnly,
)
from elasticd.trainer.client.connection import elastic_node_range, generation, give_up
from elasticd.trainer.client.phases import phase
from elasticd.trainer.client.progress import Progress

# These names are imported on first use. They need torch with DTensor and DCP, which take seconds to
# import. The names above need none of that.
_LAZY_MODULES = {
    "Checkpointer": "checkpoint.checkpointer",
    "DeepSpeedState": "frameworks.deepspeed",
    "ElasticSampler": "sampler",
    "Unplanned": "torch_private",
    "leave_out": "checkpoint.state.omissions",
    "load": "checkpoint.load.api",
    "restartable": "inprocess.wrapper",
}

if TYPE_CHECKING:
    from elasticd.trainer.checkpoint.checkpointer import Checkpointer
    from elasticd.trainer.checkpoint.load.api import load
    from elasticd.trainer.checkpoint.state.omissions import leave_out
    from elasticd.trainer.frameworks.deepspeed import DeepSpeedState
    from elasticd.trainer.inprocess.wrapper import restartable
    from elasticd.trainer.sampler import ElasticSampler
    from elasticd.trainer.torch_private import Unplanned
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY_MODULES]


__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DeepSpeedState",
    "ElasticSampler",
    "Interchangeable",
    "PerRank",
    "Progress",
    "Replicated",
    "TrainableOnly",
    "Unplanned",
    "elastic_node_range",
    "generation",
    "give_up",
    "leave_out",
    "load",
    "phase",
    "restartable",
]
