"""One of two ranks that resume DeepSpeed engines: the arguments name the configurations.

Each configuration is trained without interruption, and then resumed in a new engine from a
Checkpointer and from DeepSpeed's own checkpoint. Each rank writes what it saw to a JSON file.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from torch import nn

from elasticd.trainer import Checkpointer, CheckpointError, Interchangeable, TrainableOnly
from elasticd.trainer.checkpoint.digest import digest
from elasticd.trainer.frameworks.deepspeed import DeepSpeedState, unsupported_reason

SAVED_STEP, STEPS, MICRO_STEPS = 5, 9, 2
BASE_ROWS = 80_001  # half of these rows in 16 bits are too large to be saved anyway
# The scale overflows at first, so some steps are skipped. It grows again after the resume.
FP16 = {"enabled": True, "initial_scale_power": 23, "loss_scale_window": 3, "hysteresis": 1}
AUTOCAST_SCALERS = [
    ("engine", "torch_autocast_z0_gradscaler"),
    ("optimizer", "torch_autocast_gradscaler"),
]
WORDS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": FP16},
    "fp32grads": {"data_types": {"grad_accum_dtype": "fp32"}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "accumulate3": {"gradient_accumulation_steps": 3},
    "warmup": {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20}}},
}


class Model(nn.Module):
    def __init__(self, words, seed, base_seed):
        super().__init__()
        torch.manual_seed(base_seed)
        rows = BASE_ROWS if "frozen" in words else 7
        self.base = nn.Embedding(rows, 15).requires_grad_(False)
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(15, 15), nn.Dropout(0.2), nn.Linear(15, 15))
        self.head = nn.Linear(15, 15)
        self.head.weight = self.body[0].weight
        self.register_buffer("mean", torch.zeros(15))  # this differs between ranks

    def forward(self, tokens):
        hidden = self.body(self.base(tokens))
        self.mean.lerp_(hidden.detach().mean(0).to(self.mean.dtype), 0.5)
        return self.head(hidden + self.mean.to(hidden.dtype)).float().square().mean()


def build(name, seed=0, base_seed=0):
    words = name.split("-")
    zero = {"stage": int(words[0][-1]), "stage3_param_persistence_threshold": 20}
    zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 100}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": MICRO_STEPS}
    config |= {"zero_optimization": zero, "gradient_clipping": 1.0}
    for word in words:
        config |= WORDS.get(word, {})
    if "offload" in words or "cpuadam" in words:
        zero["offload_optimizer"] = {"device": "cpu"}
        zero |= {"offload_param": {"device": "cpu"}} if zero["stage"] == 3 else {}
        config["zero_force_ds_cpu_optimizer"] = False
    if "elastic" in words:
        zero["elastic_checkpoint"] = True
    model = Model(words, seed, base_seed)
    if "pipeline" in words:
        model = deepspeed.PipelineModule([*model.body], num_stages=1)
    if "reference" in words:
        return deepspeed.initialize(model=model.eval(), config=config)[0]
    # With this, the engine wraps AdamW as it would wrap FusedAdam, which is slow to compile.
    deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW if "fused" in words else FusedAdam
    trained = [(key, p) for key, p in model.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for key, p in trained if "weight" in key]},
        {"params": [p for key, p in trained if "bias" in key], "weight_decay": 0.0},
    ]
    kind = deepspeed.ops.adam.DeepSpeedCPUAdam if "cpuadam" in words else torch.optim.AdamW
    optimizer = kind(groups, lr=0.01)
    scheduler = None if "warmup" in words else torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    arguments = {"optimizer": optimizer, "lr_scheduler": scheduler, "config": config}
    with contextlib.ExitStack() as stack:
        if "partitioned" in words:  # the optimizer that older versions choose for bfloat16
            choice = (deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check")
            stack.enter_context(mock.patch.object(*choice, return_value="bf16"))
        return deepspeed.initialize(model=model, **arguments)[0]


def train(engine, name, steps):
    losses = []
    for step in steps:
        torch.manual_seed(100 * step + dist.get_rank())
        for _ in range(MICRO_STEPS):
            loss = engine(torch.randint(7, (4,)))
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        if "edited" in name:
            edited = [engine.module.base.weight, engine.module.head.bias]
            with deepspeed.zero.GatheredParameters(edited, modifier_rank=0):
                for parameter in edited:
                    parameter.data.mul_(0.5)
    return losses


def observe(engine):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        weights = {key: digest(value) for key, value in engine.module.state_dict().items()}
    counters = [engine.global_steps, engine.global_samples, engine.skipped_steps]
    scaler = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    scale = getattr(scaler, "cur_scale", None)
    for owner, name in AUTOCAST_SCALERS:
        if scaler := getattr(engine if owner == "engine" else engine.optimizer, name, None):
            scale = scaler.state_dict()
    return {"weights": weights, "counters": counters, "scale": scale, "lr": engine.get_lr()}


def open_checkpointer(name, engine):
    return Checkpointer(name, {"engine": Interchangeable(TrainableOnly(DeepSpeedState(engine)))})


def resume(name):
    engine = build(name)
    with open_checkpointer(name, engine) as checkpointer:
        train(engine, name, range(checkpointer.restore(), SAVED_STEP))
        checkpointer.step_done(SAVED_STEP)
    engine.save_checkpoint(f"own-{name}")
    mean = engine.module.mean.clone()
    later = range(SAVED_STEP, STEPS)
    result = {"undisturbed": [train(engine, name, later), observe(engine)]}
    engine = build(name, seed=1)
    with open_checkpointer(name, engine) as checkpointer:
        assert checkpointer.restore() == SAVED_STEP
    result["restored"] = [train(engine, name, later), observe(engine)]
    engine = build(name, seed=1)
    engine.load_checkpoint(f"own-{name}")
    engine.module.mean.copy_(mean)  # below stage 3, DeepSpeed saves only rank 0's buffers
    result["own"] = [train(engine, name, later), observe(engine)]
    result["bytes"] = sum(path.stat().st_size for path in Path(name).glob("step-*/*.distcp"))
    return result


def resume_reference(name):
    """Returns the outputs of a saved and a restored engine that have no optimizer."""
    outputs = []
    for seed in (0, 1):
        engine = build(name, seed)
        with torch.no_grad(), open_checkpointer(name, engine) as checkpointer:
            for _ in range(3):  # ZeRO-3 then keeps the small parameters gathered
                engine(torch.arange(4))
            if checkpointer.restore() == 0:
                checkpointer.step_done(1)
                checkpointer.close()
            outputs.append(engine(torch.arange(4)).item())
    return outputs


def refusal(saved_name, name, **seeds):
    engine = build(name, seed=1, **seeds)
    before = observe(engine)
    checkpointer = open_checkpointer(saved_name, engine)
    try:
        checkpointer.restore()
    except CheckpointError as error:
        return str(error) if observe(engine) == before else "the engine has changed"
    finally:
        checkpointer.close()
    return "restored"


def steps_after_restore(saved_name, name):
    """Returns the engine's step after each of three micro-batches."""
    engine = build(name)
    with open_checkpointer(saved_name, engine) as checkpointer:
        checkpointer.restore()
    steps = []
    for _ in range(3):
        engine.backward(engine(torch.arange(4)))
        engine.step()
        steps.append(engine.global_steps - SAVED_STEP)
    return steps


def run(argument):
    match argument.split(":"):
        case ["steps", saved_name, name]:
            return steps_after_restore(saved_name, name)
        case ["layout", name]:
            return DeepSpeedState(build(name)).state_dict()["layout"]
        case ["other-base", name]:
            return refusal(name, name, base_seed=1)
        case ["other-config", saved_name, name]:
            return refusal(saved_name, name)
        case ["reason", name]:
            engine = build(name)
            if "renamed" in name:  # as in a later version
                del engine.micro_steps
            return unsupported_reason(engine)
        case [name]:
            return resume_reference(name) if "reference" in name else resume(name)


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to compile
    # DeepSpeed refuses float16 on a CPU without instructions for it, although torch emulates them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
    results = {argument: run(argument) for argument in sys.argv[1:]}
    Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
