"""Small Trainers whose result depends on every part of their state, by the name of the set-up."""

import dataclasses
import os
import random

import accelerate.state
import numpy as np
import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers.trainer_callback import ExportableState

from tests import tiny_models

ARGUMENTS = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
ARGUMENTS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
ARGUMENTS |= {"num_train_epochs": 2, "logging_steps": 2, "save_steps": 3, "save_total_limit": 2}
ARGUMENTS |= {"per_device_eval_batch_size": 4, "dataloader_pin_memory": False}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"}
EACH_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
REWARD_HEAD = {"head": transformers.AutoModelForSequenceClassification, "num_labels": 1}
TIMED = ("runtime", "per_second")
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(64, 1)  # first, so that DDP has buckets to regroup
        self.embedding = torch.nn.Embedding(50, 16)
        self.hidden = torch.nn.Linear(16, 64)
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self, input_ids, labels):
        hidden = self.dropout(self.hidden(self.embedding(input_ids)).tanh())
        return {"loss": (self.head(hidden).mean((1, 2)) - labels).square().mean()}


def make_rows(count):
    return [{"input_ids": [n % 50] * (3 + n % 4), "labels": n / count} for n in range(count)]


def collate(rows):
    """Draws from all three global generators, as masking or augmentation does."""
    tokens = torch.tensor([row["input_ids"][:3] for row in rows])
    noise = torch.rand(len(rows)) + random.random() + np.random.rand()
    return {"input_ids": tokens, "labels": torch.tensor([r["labels"] for r in rows]) + noise / 9}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.rows, len(self.rows)))


class Recorder(transformers.TrainerCallback):
    """Appends each event that must happen exactly once to a list, which outlives the Trainer."""

    def __init__(self, events):
        for name in ("on_step_end", "on_epoch_end", "on_log", "on_evaluate", "on_save"):
            setattr(self, name, lambda _, s, *a, n=name, **k: events.append((n, s.global_step)))


class Draws(transformers.TrainerCallback):
    """Draws a random number in the two events that a restore repeats."""

    def on_train_begin(self, *_, **__):
        torch.rand(1)

    on_epoch_begin = on_train_begin


class EndsEpochsEarly(transformers.TrainerCallback, ExportableState):
    def on_train_begin(self, *_, **__):
        self.steps = {0: 0}  # a key that JSON would turn into text

    def on_step_end(self, args, state, control, **_):
        self.steps[0] += 1
        control.should_epoch_stop = self.steps[0] % 2 == 0

    def state(self):
        return {"args": {}, "attributes": {"steps": getattr(self, "steps", None)}}


def plain(directory, callbacks=(), wrap=list, **arguments):
    """An epoch has 4 steps. Its last window has one batch instead of two."""
    transformers.set_seed(0)
    return transformers.Trainer(
        Model(),
        transformers.TrainingArguments(str(directory), **ARGUMENTS | arguments),
        data_collator=collate,
        train_dataset=wrap(make_rows(14 * WORLD_SIZE)),
        eval_dataset=make_rows(4 * WORLD_SIZE),
        callbacks=list(callbacks),
    )


def early_stopping(directory):
    """The loss counts as better when it grows, so the first evaluation stays the best."""
    stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=100)
    settings = EVALUATES | {"num_train_epochs": 9, "greater_is_better": True}
    return plain(directory, [stopping], load_best_model_at_end=True, **settings)


def scaled(directory):
    """Accelerate makes a scaler only on a GPU. The gradients stay scaled, so the scale matters."""
    trainer = plain(directory)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=3)
    return trainer


def watched(directory):
    """Only rank 0 has a hook on a gradient, as with `wandb.watch`. No sum depends on its order."""
    trainer = plain(directory, ddp_find_unused_parameters=False, max_steps=2, learning_rate=0.0)
    trainer.args.max_grad_norm, trainer.args.logging_strategy = 0, "no"
    if trainer.args.process_index == 0:
        trainer.model.head.bias.register_hook(lambda _: None)
    return trainer


def language_model(head=transformers.AutoModelForCausalLM, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "vocab_size": 258, "attention_dropout": 0.1}
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model("llama", **sizes | settings)
    return head.from_config(config)


def tokenizer(directory):
    path = tiny_models.make_tokenizer(directory.with_name(f"tokenizer-{os.getpid()}"))
    return transformers.AutoTokenizer.from_pretrained(path, pad_token="</s>", mask_token="<s>")


def masked(directory):
    """The collator has a generator of its own, which evaluation uses too."""
    collator = transformers.DataCollatorForLanguageModeling(
        tokenizer(directory), mlm_probability=0.5, seed=1
    )
    rows = [{"input_ids": list(range(2 + n, 14 + n))} for n in range(14 * WORLD_SIZE)]
    arguments = transformers.TrainingArguments(str(directory), **ARGUMENTS | EVALUATES)
    return transformers.Trainer(language_model(), arguments, collator, rows, rows[:4])


def trl_trainer(kind, directory, arguments=None, **objects):
    import datasets
    import trl

    count = 14 * WORLD_SIZE
    rows = [{"prompt": f"{n}+1=", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(count)]
    if kind == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    settings = ARGUMENTS | {"bf16": False} | (arguments or {})
    # The arguments come first, because with ZeRO-3 they change how a model is initialized.
    config = getattr(trl, f"{kind}Config")(str(directory), **settings)
    return getattr(trl, f"{kind}Trainer")(
        model=language_model(**REWARD_HEAD if kind == "Reward" else {}),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(directory),
        **objects,
    )


def sft(directory, **arguments):
    return trl_trainer("SFT", directory, arguments)


def lora(directory, **arguments):
    import peft

    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    return trl_trainer("SFT", directory, arguments, peft_config=adapter)


def dpo(directory, **arguments):
    arguments["disable_dropout"] = False
    return trl_trainer("DPO", directory, arguments, ref_model=language_model().eval())


def synced_dpo(directory, **arguments):
    return dpo(directory, sync_ref_model=True, ref_model_sync_steps=2, **arguments)


def sharded(make, directory, **arguments):
    """Accelerate shards only on GPUs, so it is told that the ranks' CPUs are GPUs with gloo."""
    os.environ |= {"ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}
    backend = ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.state.PartialState._prepare_backend = lambda *_: backend
    return make(directory, use_cpu=False, optim="adamw_torch", **arguments)


def fsdp2(make, directory):
    config = {"version": 2, "cpu_ram_efficient_loading": False}
    return sharded(make, directory, fsdp=True, fsdp_config=config)


def zero(make, directory, stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to compile
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000)
    config = dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": stage, **buckets}}
    trainer = sharded(make, directory, deepspeed=config)
    if stage == 3:  # the Trainer counts only the parameters that happen to be gathered
        trainer.floating_point_ops = lambda _: 0
    return trainer


SETUPS = {
    "evaluates": lambda d: plain(d, [Draws()], eval_on_start=True, **EVALUATES),
    "each epoch": lambda d: plain(d, lr_scheduler_type="reduce_lr_on_plateau", **EACH_EPOCH),
    "ends within an epoch": lambda d: plain(d, max_steps=6, save_strategy="no"),
    "early stopping": early_stopping,
    "ends epochs early": lambda d: plain(d, [EndsEpochsEarly()], num_train_epochs=3),
    "stream": lambda d: plain(d, wrap=Stream, max_steps=9, **EACH_EPOCH),
    "by length": lambda d: plain(d, train_sampling_strategy="group_by_length"),
    "unseeded sampler": lambda d: plain(d, accelerator_config={"use_seedable_sampler": False}),
    "workers": lambda d: plain(d, dataloader_num_workers=2),
    "persistent workers": lambda d: plain(
        d, dataloader_num_workers=1, dataloader_persistent_workers=True
    ),
    "regrouped buckets": lambda d: plain(d, ddp_find_unused_parameters=False),
    "watched": watched,
    "scaled": scaled,
    "masked": masked,
    "lora": lora,
    "synced reference": synced_dpo,
    "kto": lambda d: trl_trainer("KTO", d, ref_model=language_model().eval()),
    "reward": lambda d: trl_trainer("Reward", d),
    "precomputed reference": lambda d: dpo(d, precompute_ref_log_probs=True),
}
SHARDED_SETUPS = {
    "fsdp2": lambda d: fsdp2(sft, d),
    "fsdp2 with lora": lambda d: fsdp2(lora, d),
    "fsdp2 with a synced reference": lambda d: fsdp2(synced_dpo, d),
    "zero1 with lora": lambda d: zero(lora, d, 1),
    "zero2": lambda d: zero(sft, d, 2),
    "zero2 with a synced reference": lambda d: zero(synced_dpo, d, 2),
    "zero3": lambda d: zero(sft, d, 3),
}


def outcome(trainer):
    """Returns this rank's weights and the Trainer's state, without measured times."""

    def local(parameter):
        shard = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        return getattr(parameter, "ds_tensor", shard).detach().flatten().tolist()

    state = dataclasses.asdict(trainer.state)
    state["best_model_checkpoint"] = os.path.basename(state["best_model_checkpoint"] or "")
    state["log_history"] = [
        {key: value for key, value in entry.items() if not key.endswith(TIMED)}
        for entry in state["log_history"]
    ]
    del state["stateful_callbacks"]  # the Trainer fills it at a save, and only on rank 0
    return state | {"weights": hash(tuple(x for p in trainer.model.parameters() for x in local(p)))}
