"""A stand-in that runs Megatron's CUDA calls on the CPU. The CPU's generator acts as the GPU's."""

import sys
from unittest import mock

import torch
import torch._dynamo  # imported first, so that it does not find the stand-in for triton


class TensorsOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def count_gpus():
    """Shows one GPU to Megatron, and none to torch's own code."""
    return int(sys._getframe(1).f_globals["__name__"].startswith("megatron"))


def install():
    sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock(__version__="3.5.0")
    from megatron.core.tensor_parallel import random
    from megatron.training import initialize, training

    cuda = torch.cuda
    cuda.is_available = cuda.device_count = count_gpus
    cuda.current_device = lambda: "cpu"
    for name in ("set_device", "synchronize", "current_stream", "Stream", "stream"):
        setattr(cuda, name, mock.MagicMock())
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    random._set_cuda_rng_state = cuda.set_rng_state
    initialize._warmup_jit_function = training.warmup_training_kernels = mock.Mock()
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda value, *_, **__: value
    TensorsOnCpu().__enter__()
