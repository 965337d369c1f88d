"""Puts a run's parts together: its data, its model, and its reference."""

import contextlib
import functools

from elasticd.trainer import Checkpointer, generation, phase
from elasticd.trainer.dpo import files, weights
from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.data import Limits
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.model import Shape
from elasticd.trainer.dpo.parallel import World
from elasticd.trainer.dpo.policy import BuiltIn, Policy
from elasticd.trainer.dpo.recipe import Recipe
from elasticd.trainer.dpo.reference import Need, Reference
from elasticd.trainer.dpo.report import Report
from elasticd.trainer.dpo.splits import Order, Split, open_split
from elasticd.trainer.dpo.texts import ByteTokenizer, Tokenizer
from elasticd.trainer.dpo.trainer import Trainer

_PASSES_AT_ONCE = 4  # of the reference. A fault costs no more than these


class Run:
    # These three depend on what a resumed run has settled before.
    order: Order
    training: Reference
    held_out: Reference | None

    @phase("preparing the data and the model", None)
    def __init__(self, config: Config, world: World, report: Report) -> None:
        self._config, self._world, self._report = config, world, report
        policy, self._splits = _open(config, world)
        world.meet()
        for split in self._splits:
            report.say(str(split.pairs.summary))
        self.trainer = Trainer(config, policy, world)
        summary = self._splits[0].pairs.summary
        data = f"{summary.pairs} pairs with checksum {summary.digest}"
        first_size = (
            world.on_first(lambda: _first_world_size(config, world)) if config.pairs_a_rank else 0
        )
        self._recipe = Recipe(config, first_size, **policy.description, training_data=data)
        # The recipe comes first, since it explains a mismatch best.
        self.state = {"recipe": self._recipe, "model": policy.model}
        self.state["optimizer"] = self.trainer.optimizer

    def resume(self, checkpointer: Checkpointer) -> int:
        """Returns the steps that are done. The first weights are read only if they are needed."""
        config, world, recipe, policy = self._config, self._world, self._recipe, self.trainer.policy
        done = checkpointer.restore()
        if not done:
            recipe.first_weights = world.on_first(lambda: weights.first_digest(config, policy))
            self._load_first_weights()
            tolerance = 1e-3 if config.dtype == "float32" else 0.1
            recipe.is_packed = not world.largest(not policy.find_shortcuts(world.device, tolerance))
            self.trainer.release()
            if not recipe.is_packed:
                self._report.say(
                    "this model cannot share a prompt between two completions: padding"
                )
        self._report.say(f"each step takes {recipe.global_batch_size} pairs")
        policy.take_shortcuts(recipe.is_packed)
        references = self._open_references()
        is_complete = world.on_first(lambda: [one.is_complete() for one in references])
        missing = [one for one, whole in zip(references, is_complete, strict=True) if not whole]
        if missing and done:
            self._check_first_weights()
            self._load_first_weights()
        for reference in missing:
            score = functools.partial(self.trainer.score, reference.pairs)
            at_once = _PASSES_AT_ONCE * self.trainer.eval_batch_size * world.size
            with self._report.counting("reference", reference.need.count) as tell:
                reference.compute(score, at_once, world, tell)
        if missing and done and checkpointer.restore() != done:
            raise RuntimeError("the checkpoint has changed while the reference was computed")
        return done

    def _open_references(self) -> list[Reference]:
        config, batch = self._config, self._recipe.global_batch_size
        sizes = [len(split.pairs) for split in self._splits]
        self.order = Order(config, sizes[0], batch)
        needs = [Need(self.order.name, self.order.at, min(sizes[0], config.max_iters * batch))]
        for size in sizes[1:]:
            needs.append(Need("in-order", int, min(size, (config.eval_iters or size) * batch)))
        model = {k: v for k, v in self.trainer.policy.description.items() if k != "model"}
        origin = (self._recipe.first_weights, model, config.dtype)
        references = [
            Reference(split.pairs, need, config.cache, config.model_cache_loss_name, origin)
            for split, need in zip(self._splits, needs, strict=True)
        ]
        self.training, self.held_out = [*references, None][:2]  # type: ignore[assignment]
        return references

    def _check_first_weights(self) -> None:
        need = "more of the reference has to be computed, from the run's first weights"
        try:
            now = self._world.on_first(
                lambda: weights.first_digest(self._config, self.trainer.policy)
            )
        except InputError as error:
            raise InputError(f"{need}: {error}") from None
        if now != self._recipe.first_weights:
            raise InputError(f"{need}, and these are others: put those back, or the cache")

    @phase("loading the first weights", None)
    def _load_first_weights(self) -> None:
        if misfits := weights.load_first(self._config, self.trainer.policy):
            more = f", and {len(misfits) - 3} more" if misfits[3:] else ""
            self._report.say(f"not preloaded: {'; '.join(misfits[:3])}{more}")
        self._world.meet()


def _first_world_size(config: Config, world: World) -> int:
    """A node may be lost before there is a snapshot to remember it."""
    path = config.out_dir / "first-world-size"
    if generation() > 1:
        with contextlib.suppress(OSError, ValueError):
            return int(path.read_text())
    with files.replacing(path) as file:
        file.write(b"%d" % world.size)
    return world.size


def _open(config: Config, world: World) -> tuple[Policy, list[Split]]:
    policy: Policy | None = None
    tokenizer: Tokenizer = ByteTokenizer()
    block_size = config.block_size
    if config.model and config.is_hugging_face:
        from elasticd.trainer.dpo import hugging_face  # it takes seconds to import

        folder = hugging_face.locate(config.model)
        tokenizer = own = hugging_face.Tokenizer(folder)
        policy = pretrained = hugging_face.Pretrained(config.model, folder, own, block_size)
        block_size = pretrained.context
    limits = Limits(block_size, config.t_text, config.t_audio)
    names = ["train", "val"] if config.val_filename else ["train"]
    splits = [open_split(name, config, tokenizer, limits, world) for name in names]
    if splits[0].vocabularies != splits[-1].vocabularies:
        raise InputError("the held-out token pairs have another vocabulary than those to train on")
    return policy or BuiltIn(Shape.of(config, splits[0].vocabularies)), splits
