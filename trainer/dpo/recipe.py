"""What a run has settled for good. It is checkpointed to be compared, and to be taken over."""

from typing import Any

from elasticd.trainer.dpo.config import Config

_KEPT = {"shuffle_data", "local_shuffle_data", "dpo_beta", "label_smoothing", "sft_loss_scale"}


class Recipe:
    def __init__(self, config: Config, world_size: int, **settings: Any) -> None:
        own = {"seed": config.full_seed, "loss_type": config.loss}
        self._settings = settings | own | config.model_dump(include=_KEPT)
        self._pairs_a_rank = config.pairs_a_rank
        self.global_batch_size = world_size * (config.pairs_a_rank or 0) or config.global_batch_size
        self.first_weights = ""  # their digest
        self.is_packed = True

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): value for name, value in vars(self).items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        compared = {
            name: (saved["settings"].get(name, now), now) for name, now in self._settings.items()
        }
        if self._pairs_a_rank and saved["pairs_a_rank"]:  # the first world size still counts
            name = "batch_size x gradient_accumulation_steps"
            compared[name] = (saved["pairs_a_rank"], self._pairs_a_rank)
        else:
            compared["global_batch_size"] = (saved["global_batch_size"], self.global_batch_size)
        changed = [f"{name} was {a} and is now {b}" for name, (a, b) in compared.items() if a != b]
        if changed:
            raise ValueError(", ".join(changed))
        for name in ("global_batch_size", "first_weights", "is_packed"):
            setattr(self, name, saved[name])
