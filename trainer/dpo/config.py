"""The trainer's settings. Each is a flag, and a key of the file that --config names."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

TINY_PRESET = {"n_layer": 2, "n_head": 4, "d_head": 16, "block_size": 256, "max_cut_fraction": 1.0}
_GPT_ONLY_FLAGS = (
    *(
        "n_layer",
        "n_head",
        "n_kv_head",
        "d_head",
        "use_rotary_pos_emb",
        "rope_theta",
        "use_qk_norm",
    ),
    *("activation_f", "embed_scale_factor", "global_every_n_layers", "window_size"),
    *("train_metas_filename", "train_info_filename", "coarse_n_codebooks"),
)

LossType = Literal["dpo", "robust", "ipo", "ipo_sum"]
ShardingStrategy = Literal["full_shard", "shard_grad_op", "hybrid_shard", "no_shard"]
AttentionType = Literal["auto", "torch", "tao", "flash", "math"]


def _flag(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class DPOConfig(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    out_dir: Path = _flag(..., "the run's folder; running again resumes from it")
    data_dir: Path = _flag(Path(), "the base for relative data file names")
    cache_dir: Path | None = _flag(None, "for tokenised data and the reference; else in out_dir")
    local_cache_dir: Path | None = _flag(None, "each node copies the weights and the data here")
    master_addr: str | None = _flag(None, "rank 0's host, under srun without a launcher")
    master_port: int = _flag(29500, "and its port", ge=1, le=65535)

    train_filename: Path = _flag(..., "pairs in JSON Lines, JSON, CSV or Parquet; or a .bin")
    train_metas_filename: Path | None = _flag(None, "for a .bin: each row's text and length")
    train_info_filename: Path | None = _flag(None, "for a .bin: dtype, vocabulary and pairs")
    val_filename: Path | None = _flag(None, "held-out pairs, in the same form")
    val_metas_filename: Path | None = _flag(None, "as for training")
    val_info_filename: Path | None = _flag(None, "as for training")
    block_size: int = _flag(1024, "the most tokens of a prompt and its completion", ge=2)
    max_prompt_length: int | None = _flag(None, "in tokens; also spelled --t_text", ge=1)
    max_completion_length: int | None = _flag(None, "in tokens; also spelled --t_audio", ge=1)
    max_cut_fraction: float = _flag(0.1, "of the pairs that may be cut or dropped", ge=0, le=1)
    ignore_columns: str | None = _flag(None, "columns not to read, with commas between them")
    strings_as_chat: bool = _flag(False, "put a string prompt and answers through the template")
    chat_template: str | None = _flag(None, "a Jinja file, or plain; else the model's own")
    t_data_memmap: int | None = _flag(None, "a stored row's length; else the info file's", ge=1)
    data_coarse_n_codebooks: int | None = _flag(None, "its streams beyond the first", ge=0)
    t_memmap: int | None = _flag(None, "has no effect")
    shuffle_data: bool = _flag(True, "a new order in each epoch")
    local_shuffle_data: bool = _flag(False, "else: a new order within each 1024 rows")
    seed: int = _flag(0, "for the first weights and the order of the data", ge=0, lt=2**62)
    custom_seed_offset: int = _flag(0, "added to seed", ge=0, lt=2**62)

    model: str | None = _flag(None, "tiny, or a Hugging Face name or folder; else the built-in GPT")
    preload_checkpoint: Path | None = _flag(None, "first weights, and so the reference")
    preload_strict: bool = _flag(True, "refuse first weights that do not all fit")
    model_cache_loss_name: str = _flag("reference", "a label for its cache", max_length=100)
    n_layer: int = _flag(12, "transformer blocks", ge=1, le=4096)
    n_head: int = _flag(12, "attention heads", ge=1, le=4096)
    n_kv_head: int | None = _flag(None, "key and value heads; else n_head", ge=1)
    d_head: int = _flag(64, "width of a head", ge=2, le=4096, multiple_of=2)
    use_rotary_pos_emb: bool = _flag(True, "else positions have learned embeddings")
    rope_theta: float = _flag(10_000.0, "base of the rotary position embedding", gt=0)
    use_qk_norm: bool = _flag(False, "normalise each head's queries and keys")
    activation_f: Literal["silu", "gelu", "relu"] = _flag("silu", "silu, gelu or relu")
    embed_scale_factor: float = _flag(1.0, "multiplies the token embeddings", gt=0)
    global_every_n_layers: int = _flag(1, "the other layers attend only to a window", ge=1)
    window_size: int = _flag(1024, "of that window, in tokens", ge=1)
    coarse_n_codebooks: int = _flag(0, "streams to model beyond the first", ge=0)
    semantic_codebook_weight: float = _flag(1.0, "the first stream's weight", gt=0)
    last_codebook_weight: float = _flag(1.0, "the others' weights fall from 1 to this", ge=0)

    loss_type: LossType = _flag("dpo", "dpo, robust, ipo or ipo_sum")
    do_ipo: bool = _flag(False, "short for --loss_type ipo")
    dpo_beta: float = _flag(0.1, "how strongly to stay near the reference", gt=0)
    label_smoothing: float = _flag(0.0, "the share of labels taken to be wrong", ge=0, lt=0.5)
    sft_loss_scale: float = _flag(0.0, "the weight of the chosen tokens' cross-entropy", ge=0)

    max_iters: int | None = _flag(None, "steps in all; else one epoch, or 100 for tiny", ge=1)
    global_batch_size: int = _flag(12, "pairs a step, unless batch_size alone is given", ge=1)
    batch_size: int = _flag(16, "the most pairs in one pass of a rank", ge=1)
    gradient_accumulation_steps: int = _flag(1, "passes of a rank in each step", ge=1)
    learning_rate: float | None = _flag(None, "AdamW's peak; else 1e-6, or 1e-3 for tiny", gt=0)
    min_lr: float = _flag(0.0, "where the cosine decay ends", ge=0)
    warmup_iters: int = _flag(10, "steps of linear warm-up", ge=0)
    grad_clip: float = _flag(1.0, "the largest gradient norm; 0 for no limit", ge=0)
    allow_optimizer_change: bool = _flag(False, "let a resume change the four flags above")

    fsdp: bool = _flag(True, "False is --sharding_strategy no_shard")
    sharding_strategy: ShardingStrategy = _flag(
        "full_shard", "or shard_grad_op, hybrid_shard, no_shard"
    )
    grad_checkpointing: bool = _flag(False, "compute each block again rather than keep its values")
    dtype: Literal["float32", "bfloat16"] = _flag("float32", "bfloat16 is mixed precision")
    compile: bool = _flag(False, "torch.compile each block")
    attention_type: AttentionType = _flag(
        "auto", "tao or flash prefer flash attention; math is plain"
    )

    eval_interval: int | None = _flag(None, "steps between evaluations; one at the end", ge=1)
    eval_iters: int | None = _flag(None, "global batches in one; else all pairs", ge=1)
    eval_loss_batch_size: int | None = _flag(None, "batch_size there and for the reference", ge=1)
    step_save_iters: int | None = _flag(None, "steps between checkpoints; else automatic", ge=1)
    snapshot_every: int | None = _flag(None, "steps between snapshots; else automatic", ge=1)
    in_process: bool | None = _flag(None, "survivors keep their process; else only on a CPU")
    min_step_seconds: float = _flag(0.0, "slows the steps down, for drills with faults", ge=0)
    tensorboard_log: bool = _flag(False, "write out_dir/tensorboard")
    wandb_log: bool = _flag(False, "log to Weights & Biases")
    wandb_project: str = _flag("elasticd", "its project")
    wandb_run_name: str | None = _flag(None, "its run's name; else that of out_dir")

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**TINY_PRESET, **values} if values.get("model") == "tiny" else values

    @model_validator(mode="after")
    def _check_flag_combinations(self) -> "DPOConfig":
        if self.is_huggingface and (odd := [*filter(self.is_given, _GPT_ONLY_FLAGS)]):
            raise ValueError(f"--{odd[0]} is for the built-in GPT, not --model {self.model}")
        if self.chat_template and not self.is_huggingface:
            raise ValueError("--chat_template is for a Hugging Face model: drop it")
        if self.n_head % self.kv_heads:
            raise ValueError(f"--n_kv_head {self.kv_heads} must divide --n_head {self.n_head}")
        if self.do_ipo and self.is_given("loss_type") and "ipo" not in self.loss_type:
            raise ValueError(f"--do_ipo contradicts --loss_type {self.loss_type}: drop one")
        if self.label_smoothing and "ipo" in self.effective_loss_type:
            raise ValueError("--label_smoothing does not apply to IPO: drop it")
        if self.eval_interval and not self.val_filename:
            raise ValueError("--eval_interval needs --val_filename")
        is_val_stored = self.val_filename and (_is_bin(self.val_filename) or self.val_info_filename)
        if self.val_filename and bool(is_val_stored) != self.is_pretokenized:
            raise ValueError(
                "the held-out and the training data must both be token pairs, or neither"
            )
        if self.is_pretokenized and self.is_huggingface:
            raise ValueError("token pairs in a .bin are for the built-in GPT: drop --model")
        if self.coarse_n_codebooks and not self.is_pretokenized:
            raise ValueError("--coarse_n_codebooks needs token pairs: text has one stream")
        return self

    def is_given(self, name: str) -> bool:
        return name in self.model_fields_set and getattr(self, name) is not None

    @property
    def default_learning_rate(self) -> float:
        return 1e-3 if self.model == "tiny" else 1e-6

    @property
    def default_max_iters(self) -> int | None:
        """None stands for one epoch."""
        return 100 if self.model == "tiny" else None

    @property
    def initial_weights_source(self) -> str:
        if self.preload_checkpoint:
            return f"--preload_checkpoint {self.preload_checkpoint}"
        return f"--model {self.model}" if self.is_huggingface else f"--seed {self.full_seed}"

    @property
    def score_tolerance(self) -> float:
        """By how much rounding alone may change a token's log-probability, on average."""
        return 1e-3 if self.dtype == "float32" else 0.1

    @property
    def split_names(self) -> list[str]:
        return ["train", "val"] if self.val_filename else ["train"]

    @property
    def ignored_columns(self) -> tuple[str, ...]:
        names = (self.ignore_columns or "").lower().split(",")
        return tuple(sorted(name.strip() for name in names if name.strip()))

    @property
    def is_huggingface(self) -> bool:
        return self.model not in (None, "tiny")

    @property
    def is_pretokenized(self) -> bool:
        return _is_bin(self.train_filename) or self.train_info_filename is not None

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def effective_loss_type(self) -> str:
        return "ipo" if self.do_ipo and self.loss_type == "dpo" else self.loss_type

    @property
    def full_seed(self) -> int:
        return self.seed + self.custom_seed_offset

    @property
    def effective_cache_dir(self) -> Path:
        return self.cache_dir or self.out_dir / "cache"

    @property
    def pairs_per_rank(self) -> int | None:
        """Set if it is this that fixes the global batch, with the run's first world size."""
        if self.is_given("global_batch_size") or not self.is_given("batch_size"):
            return None
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def stream_weights(self) -> tuple[float, ...]:
        others, fall = self.coarse_n_codebooks, 1 - self.last_codebook_weight
        weights = [self.semantic_codebook_weight]
        weights += [
            1 - fall * (stream / (others - 1) if others > 1 else 1) for stream in range(others)
        ]
        return tuple(weight / sum(weights) for weight in weights)


def _is_bin(path: Path) -> bool:
    return path.suffix.lower() == ".bin"
