"""`TrainableOnly` with PEFT, on bases that bitsandbytes and torchao have quantized."""

import pytest
import torch
from torch import nn

from elasticd.trainer import Checkpointer, CheckpointError, TrainableOnly

pytestmark = pytest.mark.filterwarnings("ignore")


def quantize(model, method):
    if method.startswith("bitsandbytes"):
        layers = pytest.importorskip("bitsandbytes").nn
        if method.endswith("4"):
            layer = layers.Linear4bit(2048, 2048, quant_type="nf4")
            model.is_loaded_in_4bit = True
        else:
            layer = layers.Linear8bitLt(2048, 2048, has_fp16_weights=False)
            model.is_loaded_in_8bit = True
        layer.load_state_dict(model[0].state_dict())
        model[0] = layer.to("cpu")
    elif method == "torchao":
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model[:1], quantization.Int8WeightOnlyConfig())


def train(directory, method, steps, base_seed=0):
    peft = pytest.importorskip("peft")
    torch.manual_seed(base_seed)
    base = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 4))
    quantize(base, method)
    target = (
        "1" if method == "torchao" else "0"
    )  # PEFT needs transformers to adapt torchao's layers
    init = "pissa_niter_1" if method == "pissa" else True
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=init)
    model = peft.get_peft_model(base, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    state = {"model": TrainableOnly(model), "optimizer": optimizer}
    with Checkpointer(directory, state, keep=1) as checkpointer:
        for step in range(checkpointer.restore(), steps):
            optimizer.zero_grad()
            model(torch.randn(2, 2048)).square().mean().backward()
            optimizer.step()
            checkpointer.step_done(step + 1)
    return trained


@pytest.mark.parametrize("method", ["pissa", "bitsandbytes4", "bitsandbytes8", "torchao"])
def test_an_adapter_resumes_exactly_and_only_on_its_own_base(tmp_path, method):
    train(tmp_path / "a", method, 2)
    resumed, undisturbed = train(tmp_path / "a", method, 4), train(tmp_path / "b", method, 4)
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)
    assert sum(path.stat().st_size for path in tmp_path.glob("a/step-*/*")) < 1 << 19
    with pytest.raises(CheckpointError, match="has not built the same ones again"):
        train(tmp_path / "a", method, 5, base_seed=1)
