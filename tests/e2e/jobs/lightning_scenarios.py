"""Trains each scenario in the arguments twice: undisturbed, and with elasticd and faults.

The first argument is the Lightning package. A start skips the scenarios that have a result.
"""

import datetime
import hashlib
import importlib
import json
import os
import sys
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

if sys.argv[1] == "pytorch_lightning":
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

from lightning_probe import Probe, note

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = torch.cuda.is_available()


class Noisy(Dataset):
    """Augments each sample with the global generator."""

    def __init__(self, count=24, offset=0.0):
        self.rows = torch.linspace(-1, 1, count * 4).view(count, 4) + offset

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.rand(4) / 10


class Stream(IterableDataset):
    def __iter__(self):
        return iter([Noisy()[index] for index in range(12)] * 2)


def loader(count=24, offset=0.0, **options):
    return DataLoader(Noisy(count * WORLD_SIZE, offset), 4, **{"shuffle": True} | options)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1))
        self.history = []  # what the run has computed other than weights

    def loss(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.history.append(self.trainer.callback_metrics["val_loss"].item())


class WithHooks(Model):
    """Has epoch metrics that a plateau scheduler reads, and hooks that change the weights."""

    def __init__(self):
        super().__init__()
        self.largest = torchmetrics.MaxMetric()
        self.losses = torchmetrics.CatMetric()

    def on_train_epoch_start(self):
        self.scale = 1 + torch.rand(()).item()
        self.net[0].weight.data.mul_(0.9)
        self.net[0].bias.requires_grad_(self.current_epoch != 1)

    def training_step(self, batch):
        loss = self.loss(batch) * self.scale
        self.largest.update(loss.detach())
        self.losses.update(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("total", loss, on_step=False, on_epoch=True, reduce_fx=sum)
        self.log("largest", self.largest, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.history.append({name: value.item() for name, value in sorted(metrics.items())})
        self.history.append(self.losses.compute().tolist())
        self.losses.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


class TwoOptimizers(Model):
    """Carries the gradients of one layer from each step into the next."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.manual_backward(self.loss(batch))
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters(), lr=0.02) for index in (0, 3)]


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches  # this creates the loader early
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Lora(Model):
    def __init__(self):
        super().__init__()
        peft = importlib.import_module("peft")
        base = nn.Sequential(nn.Linear(4, 768), nn.Linear(768, 768), nn.Linear(768, 1))
        config = peft.LoraConfig(r=2, target_modules=["1"], lora_dropout=0.2)
        self.net = peft.get_peft_model(base, config)


class Exporting(Model):
    def on_save_checkpoint(self, checkpoint):
        torch.save(torch.zeros(10_000), f"export-{self.global_step}.pt")


class Gathering(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps"] = self.all_gather(self.global_step)


class Unloadable(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["date"] = datetime.date(2020, 1, 1)


class Curriculum(pl.LightningDataModule):
    """Makes other data at each call, from its own state and from the global generator."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def train_dataloader(self):
        self.calls += 1
        return loader(offset=self.calls / 10 + torch.rand(()).item())

    def val_dataloader(self):
        return loader(8, shuffle=False)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class DeepSpeedOnAnyDevice(pl.strategies.DeepSpeedStrategy):
    """Leaves out Lightning's two checks that refuse a CPU. DeepSpeed itself accepts one."""

    root_device = torch.device("cpu", 0)  # DeepSpeed needs an index

    def setup_environment(self):
        importlib.import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
        pl.strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def deepspeed(stage):
    """An epoch has 7 batches, so DeepSpeed's steps soon differ from Lightning's."""
    kind = pl.strategies.DeepSpeedStrategy if ON_GPU else DeepSpeedOnAnyDevice
    strategy = kind(stage=stage, allgather_bucket_size=10_000, reduce_bucket_size=10_000)
    strategy.config["zero_force_ds_cpu_optimizer"] = False
    strategy.config["zero_optimization"]["sub_group_size"] = 10_000
    saver = pl.callbacks.ModelCheckpoint(f"out/zero{stage}", every_n_train_steps=5)
    settings = {"strategy": strategy, "callbacks": [saver], "enable_checkpointing": True}
    return {"train": loader(28), "pauses": [["batch", 5], ["batch", 7]], **settings}


def stateful():
    module = importlib.import_module("torchdata.stateful_dataloader")
    return {"train": module.StatefulDataLoader(Noisy(24 * WORLD_SIZE), 4, shuffle=True)}


def with_workers():
    options = {"num_workers": 1, "persistent_workers": True}
    # The generators of persistent validation workers are not restored, so this data has no noise.
    return {"train": loader(**options), "val": DataLoader(Noisy(8).rows, 4, **options)}


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=2)
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}


def explicit_callback():
    callback = importlib.import_module("elasticd.trainer.lightning").ElasticCallback(600)
    return {"callbacks": [callback]}


SCENARIOS = {
    "hooks": lambda: {
        "model": WithHooks(),
        "val_check_interval": 4,
        "callbacks": [pl.callbacks.EMAWeightAveraging(decay=0.5)],
        "pauses": [["batch", 1], ["validation", 5], ["batch", 6], ["fit_end", 9]],
    },
    "manual": lambda: {
        "model": TwoOptimizers(),
        "accumulate_grad_batches": 1,
        "pauses": [["batch", 4], ["batch", 12]],
    },
    "datamodule": lambda: {"datamodule": Curriculum(), "reload_dataloaders_every_n_epochs": 1},
    "combined": lambda: {"train": [loader(), loader(12)], "pauses": [["batch", 2], ["batch", 4]]},
    "stream": lambda: {"train": DataLoader(Stream(), 4), "max_steps": 8},
    "one_cycle": lambda: {"model": OneCycle()},
    "stateful": stateful,
    "workers": with_workers,
    "scaler": scaled,
    "explicit": explicit_callback,
    "early_stopping": lambda: {
        "max_epochs": 10,
        "callbacks": [pl.callbacks.EarlyStopping("val_loss", min_delta=100, patience=2)],
        "pauses": [["batch", 7], ["fit_end", 9]],
    },
    "accumulation": lambda: {
        "accumulate_grad_batches": 1,
        "callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 2, 1: 3})],
    },
    "tuner": lambda: {"tune": True},
    "fsdp2": lambda: {
        "model": Sharded(),
        "strategy": pl.strategies.ModelParallelStrategy(WORLD_SIZE, 1, False),
    },
    "lora": lambda: {"model": Lora()},
    **{f"zero{stage}": lambda stage=stage: deepspeed(stage) for stage in (1, 2, 3)},
    # These get no snapshots, and no faults.
    "exporting": lambda: {"model": Exporting(), "pauses": []},
    "gathering": lambda: {"model": Gathering(), "pauses": []},
    "unloadable": lambda: {"model": Unloadable(), "pauses": []},
    "list": lambda: {"train": dict(enumerate(loader())).values(), "pauses": []},
    "swa": lambda: {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1, 2)], "pauses": []},
}


def train(name, is_disturbed):
    pl.seed_everything(RANK, verbose=False)
    scenario = {"train": loader(), "val": loader(8, shuffle=False)} | SCENARIOS[name]()
    model = scenario.pop("model", None) or Model()
    model.hparams["scenario"] = list(SCENARIOS).index(name)
    data = {"train_dataloaders": scenario.pop("train"), "val_dataloaders": scenario.pop("val")}
    data = {"datamodule": scenario.pop("datamodule")} if "datamodule" in scenario else data
    pauses = scenario.pop("pauses", [["batch", 3], ["batch", 4]])
    should_tune = scenario.pop("tune", False)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    settings = {"devices": devices, "num_nodes": WORLD_SIZE // devices, "logger": False}
    settings |= {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_checkpointing": False}
    trainer = pl.Trainer(
        enable_progress_bar=False, enable_model_summary=False, **settings | scenario
    )
    if not is_disturbed:
        unwanted = ("ElasticCallback", "ModelCheckpoint")
        trainer.callbacks = [c for c in trainer.callbacks if type(c).__name__ not in unwanted]
    if should_tune:
        pl.tuner.Tuner(trainer).lr_find(model, **data, num_training=4, update_attr=False)
    if is_disturbed:
        trainer.callbacks.insert(0, Probe(pauses, name))
    trainer.fit(model, **data)
    model.state_dict()  # this makes FSDP2 shard the weights that validation has gathered
    digest = hashlib.sha256()
    for parameter in model.parameters():
        shard = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        digest.update(str(getattr(parameter, "ds_tensor", shard).tolist()).encode())
    state = trainer.precision_plugin.state_dict()
    return [digest.hexdigest(), trainer.global_step, model.history, state]


def train_once(name, kind):
    """A start trains at most one scenario with elasticd, so that each is its first `fit` call."""
    paths = [Path(f"{name}-{kind}-{rank}.json") for rank in range(WORLD_SIZE)]
    if all(path.exists() for path in paths):
        return
    result = train(name, is_disturbed=kind == "disturbed")
    paths[RANK].write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    if kind == "disturbed":
        if RANK == WORLD_SIZE - 1:
            note(finished=name, pid=os.getpid())
        importlib.import_module("signal").pause()


for scenario_name in sys.argv[2:]:
    train_once(scenario_name, "undisturbed")
    train_once(scenario_name, "disturbed")
