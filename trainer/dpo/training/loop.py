"""A run from its start or its last step to its end."""

import time

import torch.distributed as dist

from elasticd.trainer import Checkpointer, generation, phase
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.distributed import DistributedContext
from elasticd.trainer.dpo.models import weights
from elasticd.trainer.dpo.training.metrics import MetricsLogger
from elasticd.trainer.dpo.training.run import TrainingRun
from elasticd.trainer.dpo.training.trainer import NonFiniteStepError

_CHECKPOINT_SECONDS = 300


def train(config: DPOConfig) -> None:
    world = DistributedContext(config)
    with MetricsLogger(config, is_writer=world.rank == 0) as report:
        run = TrainingRun(config, world, report)
        with Checkpointer(
            config.out_dir / "checkpoints",
            run.state,
            snapshot_every=config.snapshot_every,
            checkpoint_every=config.step_save_iters,
            checkpoint_seconds=_CHECKPOINT_SECONDS if config.step_save_iters else None,
        ) as checkpointer:
            done = run.resume(checkpointer)
            origin = {"world_size": world.size, "generation": generation()}
            report.start(done, run.schedule.max_iters, origin)
            failure = None
            try:
                _run_steps(config, run, report, checkpointer, done)
            except NonFiniteStepError as error:
                failure = error  # the block then ends normally, and saves the last good step
        if failure:
            raise failure
        if run.val_reference:
            report.log_evaluation(run.schedule.max_iters, run.trainer.evaluate(run.val_reference))
        target = config.out_dir / "final" / "model.safetensors"
        with phase("exporting", None):
            weights.export_safetensors(run.trainer.policy, target, world)
        report.log(f"wrote {target}")
    dist.destroy_process_group()


def _run_steps(
    config: DPOConfig,
    run: TrainingRun,
    report: MetricsLogger,
    checkpointer: Checkpointer,
    done: int,
) -> None:
    schedule = run.schedule
    for step in range(done + 1, schedule.max_iters + 1):
        began, samples = time.monotonic(), run.sample_order.samples_for_step(step)
        metrics = run.trainer.train_step(
            run.train_reference,
            samples,
            schedule.learning_rate_at(step),
            schedule.grad_clip,
            is_first=step == 1,
        )
        report.log_step(step, metrics, samples, run.train_reference.dataset.count_tokens(samples))
        every = config.eval_interval
        if run.val_reference and every and step % every == 0 and step < schedule.max_iters:
            report.log_evaluation(step, run.trainer.evaluate(run.val_reference))
        checkpointer.step_done(step)
        time.sleep(max(0, began + config.min_step_seconds - time.monotonic()))
