"""Prints, as JSON, the private names that elasticd uses and the installed torch lacks.

It needs no GPU: `python -m tests.gpu.private_api` works with a CUDA build on any host.
"""

import ast
import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from elasticd.agent.runtime import torch_private as runtime_module
from elasticd.trainer import torch_private as trainer_module


def used_names(module):
    """Returns the attributes and strings in a module that have one leading underscore."""
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    return {name for name in names if re.fullmatch(r"_[a-zA-Z]\w+", name)}


def existing_names():
    """Returns the attributes of the objects that the two modules use."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    linear = torch.nn.Linear(1, 1)
    owners = [
        torch,
        torch._C,
        torch._C._distributed_c10d,
        torch.cuda,
        torch.nn.parallel.DistributedDataParallel(linear),
        torch.compile(linear, backend="eager"),
        torch.optim.SGD(linear.parameters()),
        torch.utils.data.DataLoader([]),
        checkpoint_wrapper(linear),
        DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (1,))),
        dist.group.WORLD,
        Shard,
    ]
    if dist.is_nccl_available():
        owners += [dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options]
    owners += [dist.ProcessGroupGloo, dist.group.WORLD._get_backend(torch.device("cpu")).options]
    owners += [each for name, each in sys.modules.items() if name.startswith("torch.distributed")]
    names = {name for owner in owners for name in dir(owner)}
    dist.destroy_process_group()
    return names


if __name__ == "__main__":
    used = used_names(runtime_module) | used_names(trainer_module)
    missing = sorted(used - existing_names())
    print(json.dumps({"torch": torch.__version__, "used": len(used), "missing": missing}))
