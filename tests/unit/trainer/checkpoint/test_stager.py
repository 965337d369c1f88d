"""The order in which `Stager` calls CUDA's stream API, with `torch.cuda` replaced by a mock.

No data is copied and no GPU is involved. These tests do not show that a real copy is correct,
asynchronous or free of races.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.collectives import Collectives


@pytest.mark.parametrize("overlap", [False, True])
def test_the_order_of_calls_to_a_mock_of_cuda(overlap):
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters())
    planner = SavePlanner(StatefulObjects({"model": model}), Collectives(), ("run", 1), True)
    payload = planner.build_payload(5)
    payload.tensors[:] = [mock.Mock(device="gpu", is_cuda=True) for _ in payload.tensors]
    calls = mock.MagicMock()
    targets = [calls.weight if item.is_weight else calls.buffer for item in payload.layout.items]
    calls.cuda.Stream().record_event.side_effect = [calls.buffers_copied, calls.weights_copied]
    stager = Stager([optimizer], overlap)
    with mock.patch("elasticd.trainer.checkpoint.stager.torch.cuda", calls.cuda):
        stager.detect_device(payload)
        stager.stage(payload, SimpleNamespace(prepare=lambda _: targets), calls.on_done)
        stager.wait()
        training_stream = calls.cuda.current_stream.return_value
        if overlap:  # only the optimizer's hook asks the stream to wait for the weights
            training_stream.wait_event.assert_called_once_with(calls.buffers_copied)
            _, hook = optimizer._optimizer_step_pre_hooks.popitem()
            hook(optimizer, (), {})
        training_stream.wait_event.assert_called_with(calls.weights_copied)
    order = [name.rpartition(").")[2] for name, _, _ in calls.mock_calls]
    assert [name for name in order if name.endswith(("copy_", "event"))] == [
        *["buffer.copy_"] * 3,
        *["record_event", "wait_event"],
        *["weight.copy_"] * 2,
        *["record_event", "wait_event"],
    ]
    assert order.index("weights_copied.synchronize") < order.index("on_done")
