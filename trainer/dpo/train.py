"""A run from its start or its last step to its end."""

import time

import torch.distributed as dist

from elasticd.trainer import Checkpointer, generation, phase
from elasticd.trainer.dpo import weights
from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.parallel import World
from elasticd.trainer.dpo.report import Report
from elasticd.trainer.dpo.run import Run
from elasticd.trainer.dpo.trainer import NotFinite

_CHECKPOINT_SECONDS = 300


def train(config: Config) -> None:
    world = World(config)
    with Report(config, is_writer=world.rank == 0) as report:
        run = Run(config, world, report)
        with Checkpointer(
            config.out_dir / "checkpoints",
            run.state,
            snapshot_every=config.snapshot_every,
            checkpoint_every=config.step_save_iters,
            checkpoint_seconds=_CHECKPOINT_SECONDS if config.step_save_iters else None,
        ) as checkpointer:
            done = run.resume(checkpointer)
            origin = {"world_size": world.size, "generation": generation()}
            report.begin(done, run.schedule.max_iters, origin)
            failure = None
            try:
                _loop(config, run, report, checkpointer, done)
            except NotFinite as error:
                failure = error  # the block then ends normally, and saves the last good step
        if failure:
            raise failure
        if run.held_out:
            report.evaluation(run.schedule.max_iters, run.trainer.evaluate(run.held_out))
        target = config.out_dir / "final" / "model.safetensors"
        with phase("exporting", None):
            weights.export(run.trainer.policy, target, world)
        report.say(f"wrote {target}")
    dist.destroy_process_group()


def _loop(config: Config, run: Run, report: Report, checkpointer: Checkpointer, done: int) -> None:
    schedule = run.schedule
    for step in range(done + 1, schedule.max_iters + 1):
        began, samples = time.monotonic(), run.order.batch(step)
        metrics = run.trainer.step(
            run.training, samples, schedule.rate_at(step), schedule.grad_clip, is_first=step == 1
        )
        report.step(step, metrics, samples, run.training.pairs.tokens_in(samples))
        every = config.eval_interval
        if run.held_out and every and step % every == 0 and step < schedule.max_iters:
            report.evaluation(step, run.trainer.evaluate(run.held_out))
        checkpointer.step_done(step)
        time.sleep(max(0, began + config.min_step_seconds - time.monotonic()))
