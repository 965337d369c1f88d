"""`Unplanned`, as the last of 3 ranks in a fake group: its shards are short, or empty."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from elasticd.trainer import Unplanned, torch_private


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=3)
    yield init_device_mesh("cpu", (3,))
    torch_private.reset_distributed_state()


def random_on(mesh, shape, placement):
    return distribute_tensor(torch.randn(shape), mesh, [placement], src_data_rank=None)


def train(mesh, context, gradients):
    """Returns the weights and the optimizer's state, and how many operations were planned."""
    torch.manual_seed(0)
    planner = DTensor._op_dispatcher.sharding_propagator
    plan = mock.Mock(wraps=planner.propagate_op_sharding_non_cached)
    with mock.patch.object(planner, "propagate_op_sharding_non_cached", plan), context():
        model = nn.Sequential(nn.Linear(4, 8, device="meta"), nn.Linear(8, 2, device="meta"))
        fully_shard(model, mesh=mesh).to_empty(device="cpu")
        model.load_state_dict(model.state_dict(keep_vars=True))
        planned = plan.call_count
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for parameter in model.parameters():
            torch_private.local_shard(parameter).detach().normal_()
            parameter.grad = random_on(mesh, parameter.shape, gradients)
        optimizer.step()  # the first step creates the optimizer's state
        torch._C._clear_DTensor_sharding_propagator_cache()
        plan.reset_mock()
        optimizer.step()
    tensors = [t for p in model.parameters() for t in (p, optimizer.state[p]["exp_avg"])]
    found = [(t.shape, t.stride(), t.placements, t.to_local().tolist()) for t in tensors]
    return found, (planned, plan.call_count)


def test_a_model_is_built_loaded_and_updated_to_the_same_bits_without_a_plan(mesh):
    found, plans = train(mesh, Unplanned, Shard(0))
    expected, usual_plans = train(mesh, contextlib.nullcontext, Shard(0))
    assert found == expected
    assert plans == (0, 0) and all(usual_plans)


def test_gradients_with_other_placements_than_their_weights_are_left_to_dtensor(mesh):
    with pytest.raises(RuntimeError, match="placement"):
        train(mesh, Unplanned, Replicate())


def test_operations_that_change_a_dtype_or_values_are_left_to_dtensor(mesh):
    first, second = (random_on(mesh, (8, 2), Shard(0)) for _ in range(2))
    with Unplanned():
        half = torch.empty_like(first, dtype=torch.half)
        first.copy_(second)
    assert half.dtype == half.to_local().dtype == torch.half
    assert first.to_local().equal(second.to_local())
