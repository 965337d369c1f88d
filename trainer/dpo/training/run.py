"""Puts a run's parts together: its model, its data, and its reference."""

import contextlib
import functools
import importlib.metadata
import os
from typing import Any

import torch

from elasticd.trainer import Checkpointer, generation, phase
from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.data import splits
from elasticd.trainer.dpo.data.dataset import LengthLimits, PairDataset
from elasticd.trainer.dpo.data.splits import SampleOrder
from elasticd.trainer.dpo.data.tokenization import ByteTokenizer, Tokenizer
from elasticd.trainer.dpo.distributed import DistributedContext
from elasticd.trainer.dpo.errors import InputError, explain_write_errors
from elasticd.trainer.dpo.models import weights
from elasticd.trainer.dpo.models.gpt import GPTConfig
from elasticd.trainer.dpo.models.policy import GPTPolicy, PolicyModel
from elasticd.trainer.dpo.training.metrics import MetricsLogger
from elasticd.trainer.dpo.training.reference_cache import ReferenceCache, SampleRange
from elasticd.trainer.dpo.training.run_signature import RunSignature, TrainingSchedule
from elasticd.trainer.dpo.training.trainer import DPOTrainer

_REFERENCE_PASSES_PER_WRITE = 4  # of the reference. A fault costs no more than these


class TrainingRun:
    """Building one takes only what the Checkpointer needs. `resume` does the long work."""

    # These depend on what a resumed run has fixed before.
    schedule: TrainingSchedule
    sample_order: SampleOrder
    train_reference: ReferenceCache
    val_reference: ReferenceCache | None

    @phase("building the model", None)
    def __init__(self, config: DPOConfig, world: DistributedContext, report: MetricsLogger) -> None:
        self._config, self._world, self._logger = config, world, report
        policy, self._tokenizer = _build_model(config, world)
        self.trainer = DPOTrainer(config, policy, world)
        self._signature = RunSignature(config, policy.description)
        # The recipe comes first, since it explains a mismatch best.
        self.state = {"recipe": self._signature, "model": policy.model}
        self.state["optimizer"] = self.trainer.optimizer

    def resume(self, checkpointer: Checkpointer) -> int:
        """Returns the steps that are done. The first weights are read only if they are needed."""
        config, world, recipe, policy = (
            self._config,
            self._world,
            self._signature,
            self.trainer.policy,
        )
        done = checkpointer.restore()
        # Nothing is written before the restore, which refuses a folder that a live job uses.
        world.run_on_rank0(lambda: _make_cache_dir(config))
        if done:
            world.run_on_rank0(self._check_initial_weights)
        else:
            _check_new_run(config)
            if config.pairs_per_rank:
                first_size = world.run_on_rank0(lambda: _initial_world_size(config, world))
                recipe.global_batch_size = first_size * config.pairs_per_rank
        data = self._open_datasets(is_new=not done)
        self.schedule = schedule = recipe.build_schedule(len(data[0]))
        if done > schedule.max_iters:
            raise InputError(f"{config.out_dir} is at step {done} already: raise --max_iters")
        if not done:
            self._init_new_run()
        world.run_on_rank0(lambda: policy.pin_revision(config.out_dir))
        self._logger.log(
            f"training to step {schedule.max_iters}; each step takes {recipe.global_batch_size} "
            f"pairs; the learning rate peaks at {schedule.learning_rate:g}"
        )
        policy.set_packing(recipe.is_packed)
        self._fill_reference_caches(self._open_references(data), checkpointer, done)
        return done

    @phase("preparing the data", None)
    def _open_datasets(self, is_new: bool) -> list[PairDataset]:
        """Returns the training pairs, and the held-out ones if there are any."""
        config, recipe = self._config, self._signature
        context = min(config.block_size, self.trainer.policy.max_context or config.block_size)
        limits = LengthLimits(context, config.max_prompt_length, config.max_completion_length)
        data = []
        for name in config.split_names:
            pairs = splits.open_split(
                name, config, self._tokenizer, limits, self._world, recipe.data_format
            )
            self._logger.log(str(pairs.summary))
            if is_new:
                pairs.summary.validate(config.max_cut_fraction)
            data.append(pairs)
        summary = data[0].summary
        recipe.set_training_data(f"{summary.pairs} pairs with checksum {summary.digest}")
        if is_new and not config.is_pretokenized:
            self._logger.log_example(data[0], self._tokenizer)
        return data

    def _init_new_run(self) -> None:
        """Loads the first weights of a new run, and records how they are scored."""
        config, world, recipe, policy = (
            self._config,
            self._world,
            self._signature,
            self.trainer.policy,
        )
        recipe.first_weights = self._load_initial_weights()
        recipe.first_weights_source = world.run_on_rank0(lambda: config.initial_weights_source)
        can_pack = policy.supports_packing(world.device, config.score_tolerance)
        recipe.is_packed = not world.all_reduce_max(not can_pack)
        self.trainer.reshard()
        if not recipe.is_packed:
            self._logger.log("this model cannot share a prompt between two completions: padding")
        recipe.reference_environment = world.run_on_rank0(self._describe_environment)

    def _describe_environment(self) -> dict[str, Any]:
        """Returns what the scores depend on, apart from the model and the data."""
        config, device = self._config, self._world.device
        libraries = ["torch", "transformers"] if config.is_huggingface else ["torch"]
        return {
            "is_packed": self._signature.is_packed,
            "attention_type": config.attention_type,
            "compile": config.compile,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "versions": {name: importlib.metadata.version(name) for name in libraries},
        }

    def _open_references(self, data: list[PairDataset]) -> list[ReferenceCache]:
        config, recipe = self._config, self._signature
        batch, size = recipe.global_batch_size, len(data[0])
        self.sample_order = SampleOrder(config, size, batch)
        needs = [
            SampleRange(
                self.sample_order.digest,
                self.sample_order.sample_at,
                min(size, self.schedule.max_iters * batch),
            )
        ]
        for size in map(len, data[1:]):
            needs.append(
                SampleRange("in-order", int, min(size, (config.eval_iters or size) * batch))
            )
        model = {k: v for k, v in self.trainer.policy.description.items() if k != "model"}
        origin = [recipe.first_weights, model, config.dtype]
        # The run's first environment counts, so that a resume elsewhere keeps the same reference.
        if recipe.reference_environment is not None:
            origin.append(recipe.reference_environment)
        references = [
            ReferenceCache(
                pairs, need, config.effective_cache_dir, config.model_cache_loss_name, origin
            )
            for pairs, need in zip(data, needs, strict=True)
        ]
        self.train_reference = references[0]
        self.val_reference = references[1] if len(references) > 1 else None
        return references

    def _fill_reference_caches(
        self, references: list[ReferenceCache], checkpointer: Checkpointer, done: int
    ) -> None:
        """Computes what the cache lacks, and reads the references into memory."""
        world = self._world
        is_complete = world.run_on_rank0(lambda: [one.is_complete() for one in references])
        missing = [one for one, whole in zip(references, is_complete, strict=True) if not whole]
        if missing and done:
            need = "more of the reference has to be computed, from the run's first weights"
            try:
                digest = self._load_initial_weights()
            except InputError as error:
                raise InputError(f"{need}: {error}") from None
            if digest != self._signature.first_weights:
                raise InputError(f"{need}, and these are others: put those back, or the cache")
        for reference in missing:
            score = functools.partial(self.trainer.score_pairs, reference.dataset)
            at_once = _REFERENCE_PASSES_PER_WRITE * self.trainer.eval_batch_size * world.size
            with self._logger.track_progress("reference", reference.sample_range.count) as tell:
                reference.compute(score, at_once, world, tell)
        if missing and done and checkpointer.restore() != done:
            raise RuntimeError("the checkpoint has changed while the reference was computed")
        for reference in references:
            reference.load()

    def _check_initial_weights(self) -> None:
        """Refuses a resume with other first weights. The run's own may have been deleted."""
        config, recipe, policy = self._config, self._signature, self.trainer.policy
        source, is_changed = config.initial_weights_source, False
        if weights.initial_weights_exist(config, policy):
            is_changed = weights.initial_weights_digest(config, policy) != recipe.first_weights
        elif recipe.first_weights_source not in (None, source):
            raise InputError(f"{source} has no weights: check the name")
        if is_changed:
            before = f" ({recipe.first_weights_source})" if recipe.first_weights_source else ""
            raise InputError(
                f"{config.out_dir} has a run that began from other first weights{before} than "
                f"{source} gives now: resume with the run's own, or use another --out_dir"
            )

    @phase("loading the first weights", None)
    def _load_initial_weights(self) -> str:
        """Returns their digest. Each rank reads its own rows, so all nodes need the same files."""
        config, world, policy = self._config, self._world, self.trainer.policy

        def digest() -> str | None:
            return weights.initial_weights_digest(config, policy) if world.local_rank == 0 else None

        first: str = world.run_on_rank0(lambda: weights.initial_weights_digest(config, policy))
        for rank, other in enumerate(world.run_on_all(digest)):
            if other not in (None, first):
                raise InputError(
                    f"rank {rank} has other weights in {config.initial_weights_source} than rank 0: "
                    "copy the same files to every node"
                )

        def load() -> None:
            if misfits := weights.load_initial_weights(config, policy):
                more = f", and {len(misfits) - 3} more" if misfits[3:] else ""
                self._logger.log(f"not preloaded: {'; '.join(misfits[:3])}{more}")

        world.run_on_all(load)
        return first


def _make_cache_dir(config: DPOConfig) -> None:
    """The folder is private, because it holds the training data."""
    with explain_write_errors(config.effective_cache_dir):
        config.effective_cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)


def _check_new_run(config: DPOConfig) -> None:
    """Refuses flags that would start another run than the user expects."""
    if config.model is None and "preload_checkpoint" not in config.model_fields_set:
        raise InputError(
            "there is no model to tune: give --model or --preload_checkpoint. For random first "
            "weights, give --model tiny or --preload_checkpoint None"
        )
    fewest, _, most = os.environ.get("ELASTICD_NNODES", "1:1").partition(":")
    if config.pairs_per_rank and fewest != most:
        raise InputError(
            f"with --nnodes {fewest}:{most}, --batch_size would make the global batch depend on "
            "how many nodes join first: give --global_batch_size too"
        )


def _initial_world_size(config: DPOConfig, world: DistributedContext) -> int:
    """A node may be lost before there is a snapshot to remember it."""
    path = config.out_dir / "first-world-size"
    if generation() > 1:
        with contextlib.suppress(OSError, ValueError):
            return int(path.read_text())
    with files.atomic_write(path) as file:
        file.write(b"%d" % world.size)
    return world.size


def _build_model(config: DPOConfig, world: DistributedContext) -> tuple[PolicyModel, Tokenizer]:
    if not (config.model and config.is_huggingface):
        return GPTPolicy(
            GPTConfig.from_config(config, splits.read_vocabulary_sizes(config, world))
        ), ByteTokenizer()
    from elasticd.trainer.dpo.models import huggingface  # it takes seconds to import

    return huggingface.open_model(config.model, config, world)
