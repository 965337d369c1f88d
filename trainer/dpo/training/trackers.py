"""TensorBoard and Weights & Biases. Each shows one run, however often the job restarts."""

import secrets
from typing import Protocol

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.errors import InputError, import_optional


class MetricsTracker(Protocol):
    def start(self, done: int) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoardTracker:
    def __init__(self, config: DPOConfig) -> None:
        self._module = import_optional(
            "torch.utils.tensorboard", "tensorboard", "--tensorboard_log"
        )
        self._log_dir = config.out_dir / "tensorboard"

    def start(self, done: int) -> None:
        """The steps that are done again replace their first try."""
        self._writer = self._module.SummaryWriter(self._log_dir, purge_step=done + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # or a kill would leave a gap

    def close(self) -> None:
        self._writer.close()


class WandBTracker:
    def __init__(self, config: DPOConfig) -> None:
        self._module = import_optional("wandb", "wandb", "--wandb_log")
        self._config = config

    def start(self, done: int) -> None:
        config, path = self._config, self._config.out_dir / "wandb-id"
        if not path.exists():
            with files.atomic_write(path) as file:
                file.write(secrets.token_hex(8).encode())
        try:
            self._run = self._module.init(
                id=path.read_text(),
                resume="allow",
                project=config.wandb_project,
                name=config.wandb_run_name or config.out_dir.resolve().name,
                dir=config.out_dir,
                config=config.model_dump(mode="json"),
                settings={"console": "off", "quiet": True},
            )
        except self._module.errors.UsageError as error:
            raise InputError(
                f"--wandb_log: {error} (WANDB_MODE=offline needs no account)"
            ) from None
        # W&B drops a step of its own that goes back, so ours is a value like any other.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


def build_trackers(config: DPOConfig) -> list[MetricsTracker]:
    kinds = ((TensorBoardTracker, config.tensorboard_log), (WandBTracker, config.wandb_log))
    return [kind(config) for kind, is_wanted in kinds if is_wanted]
