"""The trainer's flags: `--name=value` or `--name value`, with underscores or hyphens."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

_TINY = {"n_layer": 2, "n_head": 4, "d_head": 16, "block_size": 256, "learning_rate": 1e-3}


class InputError(Exception):
    """A flag or a data file is wrong. The message names the cause and the mend."""


def _flag(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    out_dir: Path = _flag(..., "the run's folder; running again resumes from it")
    train_filename: Path = _flag(..., "JSON Lines with prompt, chosen and rejected")
    val_filename: Path | None = _flag(None, "held-out pairs, in the same form")
    data_dir: Path = _flag(Path(), "the base for relative data file names")

    model: Literal["tiny"] | None = _flag(None, "tiny: a GPT that trains on a laptop")
    n_layer: int = _flag(12, "transformer blocks", ge=1)
    n_head: int = _flag(12, "attention heads", ge=1)
    n_kv_head: int | None = _flag(None, "key and value heads; by default n_head", ge=1)
    d_head: int = _flag(64, "width of a head", ge=2, multiple_of=2)
    rope_theta: float = _flag(10_000.0, "base of the rotary position embedding", gt=0)
    block_size: int = _flag(1024, "the most tokens of a prompt and its completion", ge=2)

    loss_type: Literal["dpo", "robust", "ipo", "ipo_sum"] = _flag(
        "dpo", "dpo, robust, ipo, ipo_sum"
    )
    do_ipo: bool = _flag(False, "short for --loss_type ipo")
    dpo_beta: float = _flag(0.1, "how strongly to stay near the reference", gt=0)
    label_smoothing: float = _flag(0.0, "the share of labels taken to be wrong", ge=0, lt=0.5)

    max_iters: int = _flag(100, "steps in all", ge=1)
    global_batch_size: int = _flag(12, "pairs a step, over all ranks", ge=1)
    batch_size: int = _flag(16, "the most pairs that a rank takes at once", ge=1)
    learning_rate: float = _flag(1e-4, "AdamW's, at the end of the warm-up", gt=0)
    min_lr: float = _flag(0.0, "where the cosine decay ends", ge=0)
    warmup_iters: int = _flag(10, "steps of linear warm-up", ge=0)
    grad_clip: float = _flag(1.0, "the largest gradient norm; 0 for no limit", ge=0)
    shuffle_data: bool = _flag(True, "a new order in each epoch")
    seed: int = _flag(0, "for the first weights and the order of the data", ge=0, lt=2**63)

    eval_interval: int | None = _flag(None, "steps between evaluations; one at the end", ge=1)
    step_save_iters: int | None = _flag(None, "steps between checkpoints (automatic)", ge=1)
    snapshot_every: int | None = _flag(None, "steps between snapshots (automatic)", ge=1)
    min_step_seconds: float = _flag(0.0, "slows the steps down, for drills with faults", ge=0)

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**_TINY, **values} if values.get("model") == "tiny" else values

    @model_validator(mode="after")
    def _check_together(self) -> "Config":
        if self.n_head % self.kv_heads:
            raise ValueError(f"--n_kv_head {self.kv_heads} must divide --n_head {self.n_head}")
        if self.do_ipo and "loss_type" in self.model_fields_set and "ipo" not in self.loss_type:
            raise ValueError(f"--do_ipo contradicts --loss_type {self.loss_type}: drop one")
        if self.label_smoothing and "ipo" in self.loss:
            raise ValueError("--label_smoothing does not apply to IPO: drop it")
        if self.eval_interval and not self.val_filename:
            raise ValueError("--eval_interval needs --val_filename")
        if self.min_lr > self.learning_rate:
            raise ValueError("--min_lr must not be above --learning_rate")
        return self

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def loss(self) -> str:
        return "ipo" if self.do_ipo and self.loss_type == "dpo" else self.loss_type


def parse(argv: Sequence[str]) -> Config:
    if "--help" in argv or "-h" in argv:
        print(usage())
        raise SystemExit(0)
    try:
        return Config.model_validate(_read_flags(list(argv)))
    except ValidationError as invalid:
        raise InputError("; ".join(map(_explain, invalid.errors()))) from None


def usage() -> str:
    lines = ["usage: elasticd run [OPTIONS] -m elasticd.trainer.dpo [--NAME VALUE]...\n"]
    for name, field in Config.model_fields.items():
        default = "required" if field.is_required() else f"default: {field.default}"
        default += f"; tiny: {_TINY[name]}" if name in _TINY else ""
        lines.append(f"  --{name:<19}{field.description} ({default})")
    return "\n".join(lines)


def _read_flags(words: list[str]) -> dict[str, str]:
    values = {}
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise InputError(f"{word!r} belongs to no flag: write --NAME VALUE (see --help)")
        flag, has_value, value = word[2:].partition("=")
        name = flag.replace("-", "_")
        if name not in Config.model_fields:
            near = get_close_matches(name, Config.model_fields, n=1)
            mend = f"did you mean --{near[0]}?" if near else "see --help"
            raise InputError(f"unknown flag --{flag}: {mend}")
        if has_value:
            values[name] = value
        elif words and not words[0].startswith("--"):
            values[name] = words.pop(0)
        elif Config.model_fields[name].annotation is bool:
            values[name] = "True"
        if not values.get(name):
            raise InputError(f"--{flag} needs a value")
    return values


def _explain(error: Any) -> str:
    if not error["loc"]:
        return str(error["msg"]).removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"--{error['loc'][0]} is required"
    return f"--{error['loc'][0]} {error['input']}: {error['msg'].replace('Input', 'it', 1)}"
