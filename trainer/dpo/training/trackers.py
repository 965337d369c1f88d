"""Logs to TensorBoard and Weights & Biases, as one run across all restarts of the job."""

import secrets
from typing import Protocol

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.errors import InputError, import_optional


class MetricsTracker(Protocol):
    def start(self, steps_done: int) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoardTracker:
    def __init__(self, config: DPOConfig) -> None:
        self._module = import_optional(
            "torch.utils.tensorboard", "tensorboard", "--tensorboard_log"
        )
        self._log_dir = config.out_dir / "tensorboard"

    def start(self, steps_done: int) -> None:
        # With purge_step, a step that is repeated after a restart replaces its first attempt.
        self._writer = self._module.SummaryWriter(self._log_dir, purge_step=steps_done + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # otherwise a kill would leave a gap in the charts

    def close(self) -> None:
        self._writer.close()


class WandBTracker:
    def __init__(self, config: DPOConfig) -> None:
        self._module = import_optional("wandb", "wandb", "--wandb_log")
        self._config = config

    def start(self, steps_done: int) -> None:
        config = self._config
        id_path = config.out_dir / "wandb-id"
        if not id_path.exists():
            with files.atomic_write(id_path) as file:
                file.write(secrets.token_hex(8).encode())
        try:
            self._run = self._module.init(
                id=id_path.read_text(),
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
        # W&B drops entries whose own step counter goes back, so the step is logged as a metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


def build_trackers(config: DPOConfig) -> list[MetricsTracker]:
    trackers: list[MetricsTracker] = []
    if config.tensorboard_log:
        trackers.append(TensorBoardTracker(config))
    if config.wandb_log:
        trackers.append(WandBTracker(config))
    return trackers
