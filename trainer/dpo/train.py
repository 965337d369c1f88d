"""The training loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict

import torch
import torch.distributed as dist

from elasticd.trainer import Checkpointer, ElasticSampler, generation
from elasticd.trainer.dpo import data, parallel
from elasticd.trainer.dpo.config import Config, InputError
from elasticd.trainer.dpo.data import Batch, Pair
from elasticd.trainer.dpo.losses import Scores, pair_losses, pair_metrics
from elasticd.trainer.dpo.model import GPT, Shape
from elasticd.trainer.dpo.recipe import Recipe
from elasticd.trainer.dpo.report import Report

_CHECKPOINT_SECONDS = 300


def train(config: Config) -> None:
    pairs = data.read_pairs(config.data_dir / config.train_filename, config.block_size)
    held_out = []
    if config.val_filename:
        held_out = data.read_pairs(config.data_dir / config.val_filename, config.block_size)
    device = parallel.join()
    report = Report(config.out_dir, config.max_iters, is_writer=dist.get_rank() == 0)
    trainer = Trainer(config, device)
    sampler = ElasticSampler(
        pairs, config.global_batch_size, seed=config.seed, shuffle=config.shuffle_data
    )
    state = {
        "recipe": _recipe(config, trainer.model.shape, pairs),  # first: it explains a mismatch best
        "model": trainer.model,
        "reference": trainer.reference,
        "optimizer": trainer.optimizer,
    }
    with Checkpointer(
        config.out_dir / "checkpoints",
        state,
        snapshot_every=config.snapshot_every,
        checkpoint_every=config.step_save_iters,
        checkpoint_seconds=_CHECKPOINT_SECONDS if config.step_save_iters else None,
    ) as checkpointer:
        done = checkpointer.restore()
        if done > config.max_iters:
            raise InputError(f"{config.out_dir} is at step {done} already: raise --max_iters")
        if done:
            report.say(f"resuming from step {done}")
        origin = {"world_size": dist.get_world_size(), "generation": generation()}
        for step in range(done + 1, config.max_iters + 1):
            began = time.monotonic()
            sample_ids = sampler.global_batch(step - 1)
            metrics = trainer.step([pairs[i] for i in sample_ids], learning_rate(config, step))
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise FloatingPointError(f"step {step} is not finite, on samples {sample_ids}")
            report.step({"step": step, **metrics, "sample_ids": sample_ids, **origin})
            every = config.eval_interval
            if held_out and every and step % every == 0 and step < config.max_iters:
                report.evaluation({"step": step, **trainer.evaluate(held_out), **origin})
            checkpointer.step_done(step)
            time.sleep(max(0, began + config.min_step_seconds - time.monotonic()))
    if held_out:
        report.evaluation({"step": config.max_iters, **trainer.evaluate(held_out), **origin})
    report.export(parallel.whole_weights(trainer.model))
    dist.destroy_process_group()


def learning_rate(config: Config, step: int) -> float:
    """A linear warm-up, then half a cosine. Steps count from 1."""
    if step <= config.warmup_iters:
        return config.learning_rate * step / config.warmup_iters
    decayed = (step - 1 - config.warmup_iters) / (config.max_iters - config.warmup_iters)
    span = config.learning_rate - config.min_lr
    return config.min_lr + span * (1 + math.cos(math.pi * decayed)) / 2


class Trainer:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._config = config
        self._device = device
        heads = (config.n_head, config.kv_heads, config.d_head)
        shape = Shape(data.VOCABULARY, config.n_layer, *heads, config.rope_theta)
        self.model = parallel.build(shape, config.seed, device)
        self.reference = parallel.build(shape, config.seed, device, frozen=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.0, foreach=True)

    def step(self, pairs: Sequence[Pair], rate: float) -> dict[str, float]:
        metrics = self._run(pairs)
        limit = self._config.grad_clip or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {**metrics, "grad_norm": norm.item(), "learning_rate": rate}

    def evaluate(self, pairs: Sequence[Pair]) -> dict[str, float]:
        with torch.no_grad():
            return self._run(pairs)

    def _run(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """Takes this rank's share of the pairs, and returns the means over all of them."""
        config, world_size = self._config, dist.get_world_size()
        share = pairs[dist.get_rank() :: world_size]
        totals = []
        for start in range(0, math.ceil(len(pairs) / world_size), config.batch_size):
            batch = data.collate(share[start : start + config.batch_size], self._device)
            with torch.no_grad():
                reference = _log_probabilities(self.reference, batch)
            lengths = batch.in_completion.sum(dim=1).view(2, -1)
            scores = Scores(_log_probabilities(self.model, batch), reference, lengths)
            losses = pair_losses(scores, config.loss, config.dpo_beta, config.label_smoothing)
            if losses.requires_grad:
                # FSDP averages gradients over the ranks, and we want the mean over the pairs.
                (losses @ batch.weights * world_size / len(pairs)).backward()
            metrics = {"loss": losses, **pair_metrics(scores, config.dpo_beta)}
            totals.append(torch.stack(list(metrics.values())).detach() @ batch.weights)
        total = torch.stack(totals).sum(dim=0)
        dist.all_reduce(total)
        return dict(zip(metrics, (total / len(pairs)).tolist(), strict=True))


def _log_probabilities(model: GPT, batch: Batch) -> torch.Tensor:
    of_tokens = model(batch.inputs).log_softmax(dim=-1).gather(-1, batch.targets.unsqueeze(-1))
    sums: torch.Tensor = (of_tokens.squeeze(-1) * batch.in_completion).sum(dim=1)
    return sums.view(2, -1)


def _recipe(config: Config, shape: Shape, pairs: Sequence[Pair]) -> Recipe:
    kept = {"global_batch_size", "seed", "shuffle_data", "dpo_beta", "label_smoothing"}
    return Recipe(
        **asdict(shape),
        **config.model_dump(include=kept),
        loss_type=config.loss,
        training_data=f"{len(pairs)} pairs with checksum {data.digest(pairs)}",
    )
