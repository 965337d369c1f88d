"""Puts a run's parts together: its model, its data, and its reference."""

import contextlib
import functools
import importlib.metadata
import os
from typing import Any

import torch

from elasticd.trainer import Checkpointer, generation, phase
from elasticd.trainer.dpo import files, splits, weights
from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.data import Limits, Pairs
from elasticd.trainer.dpo.errors import InputError, writing
from elasticd.trainer.dpo.model import Shape
from elasticd.trainer.dpo.parallel import World
from elasticd.trainer.dpo.policy import BuiltIn, Policy
from elasticd.trainer.dpo.recipe import Recipe, Schedule
from elasticd.trainer.dpo.reference import Need, Reference
from elasticd.trainer.dpo.report import Report
from elasticd.trainer.dpo.splits import Order
from elasticd.trainer.dpo.texts import ByteTokenizer, Tokenizer
from elasticd.trainer.dpo.trainer import Trainer

_PASSES_AT_ONCE = 4  # of the reference. A fault costs no more than these


class Run:
    """Building one takes only what the Checkpointer needs. `resume` does the long work."""

    # These depend on what a resumed run has fixed before.
    schedule: Schedule
    order: Order
    training: Reference
    held_out: Reference | None

    @phase("building the model", None)
    def __init__(self, config: Config, world: World, report: Report) -> None:
        self._config, self._world, self._report = config, world, report
        policy, self._tokenizer = _build_model(config, world)
        self.trainer = Trainer(config, policy, world)
        self._recipe = Recipe(config, policy.description)
        # The recipe comes first, since it explains a mismatch best.
        self.state = {"recipe": self._recipe, "model": policy.model}
        self.state["optimizer"] = self.trainer.optimizer

    def resume(self, checkpointer: Checkpointer) -> int:
        """Returns the steps that are done. The first weights are read only if they are needed."""
        config, world, recipe, policy = self._config, self._world, self._recipe, self.trainer.policy
        done = checkpointer.restore()
        # Nothing is written before the restore, which refuses a folder that a live job uses.
        world.on_first(lambda: _make_cache(config))
        if done:
            world.on_first(self._check_first_weights)
        else:
            _check_new_run(config)
            if config.pairs_a_rank:
                first_size = world.on_first(lambda: _first_world_size(config, world))
                recipe.global_batch_size = first_size * config.pairs_a_rank
        data = self._open_data(is_new=not done)
        self.schedule = schedule = recipe.schedule(len(data[0]))
        if done > schedule.max_iters:
            raise InputError(f"{config.out_dir} is at step {done} already: raise --max_iters")
        if not done:
            self._start()
        world.on_first(lambda: policy.pin_revision(config.out_dir))
        self._report.say(
            f"training to step {schedule.max_iters}; each step takes {recipe.global_batch_size} "
            f"pairs; the learning rate peaks at {schedule.learning_rate:g}"
        )
        policy.take_shortcuts(recipe.is_packed)
        self._complete(self._open_references(data), checkpointer, done)
        return done

    @phase("preparing the data", None)
    def _open_data(self, is_new: bool) -> list[Pairs]:
        """Returns the training pairs, and the held-out ones if there are any."""
        config, recipe = self._config, self._recipe
        context = min(config.block_size, self.trainer.policy.max_context or config.block_size)
        limits = Limits(context, config.max_prompt_length, config.max_completion_length)
        data = []
        for name in config.split_names:
            pairs = splits.open_pairs(
                name, config, self._tokenizer, limits, self._world, recipe.data_format
            )
            self._report.say(str(pairs.summary))
            if is_new:
                pairs.summary.check(config.max_cut_fraction)
            data.append(pairs)
        summary = data[0].summary
        recipe.set_training_data(f"{summary.pairs} pairs with checksum {summary.digest}")
        if is_new and not config.has_token_pairs:
            self._report.example(data[0], self._tokenizer)
        return data

    def _start(self) -> None:
        """Loads the first weights of a new run, and records how they are scored."""
        config, world, recipe, policy = self._config, self._world, self._recipe, self.trainer.policy
        recipe.first_weights = self._load_first_weights()
        recipe.first_weights_source = world.on_first(lambda: config.first_weights_source)
        can_pack = policy.find_shortcuts(world.device, config.score_tolerance)
        recipe.is_packed = not world.largest(not can_pack)
        self.trainer.release()
        if not recipe.is_packed:
            self._report.say("this model cannot share a prompt between two completions: padding")
        recipe.reference_environment = world.on_first(self._describe_environment)

    def _describe_environment(self) -> dict[str, Any]:
        """Returns what the scores depend on, apart from the model and the data."""
        config, device = self._config, self._world.device
        libraries = ["torch", "transformers"] if config.is_hugging_face else ["torch"]
        return {
            "is_packed": self._recipe.is_packed,
            "attention_type": config.attention_type,
            "compile": config.compile,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "versions": {name: importlib.metadata.version(name) for name in libraries},
        }

    def _open_references(self, data: list[Pairs]) -> list[Reference]:
        config, recipe = self._config, self._recipe
        batch, size = recipe.global_batch_size, len(data[0])
        self.order = Order(config, size, batch)
        needs = [Need(self.order.name, self.order.at, min(size, self.schedule.max_iters * batch))]
        for size in map(len, data[1:]):
            needs.append(Need("in-order", int, min(size, (config.eval_iters or size) * batch)))
        model = {k: v for k, v in self.trainer.policy.description.items() if k != "model"}
        origin = [recipe.first_weights, model, config.dtype]
        # The run's first environment counts, so that a resume elsewhere keeps the same reference.
        if recipe.reference_environment is not None:
            origin.append(recipe.reference_environment)
        references = [
            Reference(pairs, need, config.cache, config.model_cache_loss_name, origin)
            for pairs, need in zip(data, needs, strict=True)
        ]
        self.training = references[0]
        self.held_out = references[1] if len(references) > 1 else None
        return references

    def _complete(self, references: list[Reference], checkpointer: Checkpointer, done: int) -> None:
        """Computes what the cache lacks, and reads the references into memory."""
        world = self._world
        is_complete = world.on_first(lambda: [one.is_complete() for one in references])
        missing = [one for one, whole in zip(references, is_complete, strict=True) if not whole]
        if missing and done:
            need = "more of the reference has to be computed, from the run's first weights"
            try:
                digest = self._load_first_weights()
            except InputError as error:
                raise InputError(f"{need}: {error}") from None
            if digest != self._recipe.first_weights:
                raise InputError(f"{need}, and these are others: put those back, or the cache")
        for reference in missing:
            score = functools.partial(self.trainer.score, reference.pairs)
            at_once = _PASSES_AT_ONCE * self.trainer.eval_batch_size * world.size
            with self._report.counting("reference", reference.need.count) as tell:
                reference.compute(score, at_once, world, tell)
        if missing and done and checkpointer.restore() != done:
            raise RuntimeError("the checkpoint has changed while the reference was computed")
        for reference in references:
            reference.load()

    def _check_first_weights(self) -> None:
        """Refuses a resume with other first weights. The run's own may have been deleted."""
        config, recipe, policy = self._config, self._recipe, self.trainer.policy
        source, is_changed = config.first_weights_source, False
        if weights.first_files_exist(config, policy):
            is_changed = weights.first_digest(config, policy) != recipe.first_weights
        elif recipe.first_weights_source not in (None, source):
            raise InputError(f"{source} has no weights: check the name")
        if is_changed:
            before = f" ({recipe.first_weights_source})" if recipe.first_weights_source else ""
            raise InputError(
                f"{config.out_dir} has a run that began from other first weights{before} than "
                f"{source} gives now: resume with the run's own, or use another --out_dir"
            )

    @phase("loading the first weights", None)
    def _load_first_weights(self) -> str:
        """Returns their digest. Each rank reads its own rows, so all nodes need the same files."""
        config, world, policy = self._config, self._world, self.trainer.policy

        def digest() -> str | None:
            return weights.first_digest(config, policy) if world.local_rank == 0 else None

        first: str = world.on_first(lambda: weights.first_digest(config, policy))
        for rank, other in enumerate(world.on_each(digest)):
            if other not in (None, first):
                raise InputError(
                    f"rank {rank} has other weights in {config.first_weights_source} than rank 0: "
                    "copy the same files to every node"
                )

        def load() -> None:
            if misfits := weights.load_first(config, policy):
                more = f", and {len(misfits) - 3} more" if misfits[3:] else ""
                self._report.say(f"not preloaded: {'; '.join(misfits[:3])}{more}")

        world.on_each(load)
        return first


def _make_cache(config: Config) -> None:
    """The folder is private, because it holds the training data."""
    with writing(config.cache):
        config.cache.mkdir(mode=0o700, parents=True, exist_ok=True)


def _check_new_run(config: Config) -> None:
    """Refuses flags that would start another run than the user expects."""
    if config.model is None and "preload_checkpoint" not in config.model_fields_set:
        raise InputError(
            "there is no model to tune: give --model or --preload_checkpoint. For random first "
            "weights, give --model tiny or --preload_checkpoint None"
        )
    fewest, _, most = os.environ.get("ELASTICD_NNODES", "1:1").partition(":")
    if config.pairs_a_rank and fewest != most:
        raise InputError(
            f"with --nnodes {fewest}:{most}, --batch_size would make the global batch depend on "
            "how many nodes join first: give --global_batch_size too"
        )


def _first_world_size(config: Config, world: World) -> int:
    """A node may be lost before there is a snapshot to remember it."""
    path = config.out_dir / "first-world-size"
    if generation() > 1:
        with contextlib.suppress(OSError, ValueError):
            return int(path.read_text())
    with files.replacing(path) as file:
        file.write(b"%d" % world.size)
    return world.size


def _build_model(config: Config, world: World) -> tuple[Policy, Tokenizer]:
    if not (config.model and config.is_hugging_face):
        return BuiltIn(Shape.of(config, splits.vocabularies(config, world))), ByteTokenizer()
    from elasticd.trainer.dpo import hugging_face  # it takes seconds to import

    return hugging_face.open_model(config.model, config, world)
