"""Hugging Face causal models, with their tokenizers and chat templates."""

import contextlib
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.data import Pair, as_tokens
from elasticd.trainer.dpo.errors import InputError, extra
from elasticd.trainer.dpo.logits import log_probabilities
from elasticd.trainer.dpo.packing import Batch
from elasticd.trainer.dpo.policy import Policy
from elasticd.trainer.dpo.texts import Messages

transformers = extra("transformers", "huggingface", "a Hugging Face model")

_TODAY = datetime(2025, 1, 1)  # for templates that tell the date: tokens must not change with it
_PACKED = "elasticd_pairs"
_SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_FILES = [*_SETTINGS, "model*.safetensors"]
_NOT_SHAPE = ("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures")


def locate(name: str) -> Path:
    """A restart does not wait for the hub, nor get another revision from it."""
    if Path(name).is_dir():
        return Path(name)
    hub = extra("huggingface_hub", "huggingface", "a Hugging Face model")
    with contextlib.suppress(OSError, ValueError):
        folder = Path(hub.snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        if _is_whole(folder):
            return folder
    with _explained(f"--model {name} is no folder, and the hub does not have it for us"):
        return Path(hub.snapshot_download(name, allow_patterns=_FILES))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        with _explained(f"cannot load the tokenizer in {folder}"):
            self.inner = inner = transformers.AutoTokenizer.from_pretrained(folder)
        if inner.eos_token is None:
            raise InputError(f"the tokenizer in {folder} has no end token: give it one")
        inner.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = True
        backend = getattr(inner, "backend_tokenizer", None)
        rules = backend.to_str() if backend else inner.get_vocab()
        self.digest = files.digest_of(rules, inner.chat_template, inner.special_tokens_map)
        self.first_token = inner.eos_token_id if inner.bos_token_id is None else inner.bos_token_id

    def text(self, text: str, ends: bool) -> list[int]:
        end = self.inner.eos_token
        return list(self.inner(text + end if ends and not text.endswith(end) else text).input_ids)

    def chat(self, messages: Messages, ends: bool, options: dict[str, Any]) -> list[int]:
        if not self.inner.chat_template:
            raise ValueError("this is a conversation, and the model has no chat template")
        try:
            text = self.inner.apply_chat_template(
                messages,
                add_generation_prompt=not ends,
                tokenize=False,
                **{"strftime_now": _TODAY.strftime, **options},
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refuses it ({error})") from None
        return list(self.inner(text, add_special_tokens=False).input_ids)


class Pretrained(Policy):
    model: Any

    def __init__(self, name: str, folder: Path, tokenizer: Tokenizer, block_size: int) -> None:
        super().__init__()
        with (
            _explained(f"{folder} has no causal model that transformers knows"),
            _without_weights(),
        ):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if getattr(config, "quantization_config", None):
            raise InputError(f"--model {name} is quantised: use the model that it was made from")
        self.model = model.eval()  # dropout is off
        self.weights_folder, self._tokenizer = folder, tokenizer
        kinds = model._no_split_modules or ()
        self.blocks = [module for module in model.modules() if type(module).__name__ in kinds]
        settings = {k: v for k, v in config.to_diff_dict().items() if k not in _NOT_SHAPE}
        self.description = {"model": Path(name).resolve().name, **json.loads(json.dumps(settings))}
        text = config.get_text_config()
        self.context = min(block_size, getattr(text, "max_position_embeddings", None) or block_size)
        self._own_attention = config._attn_implementation
        self._is_packed = False

    def forward(self, batch: Batch) -> torch.Tensor:
        model = self.model
        if not self._is_packed:
            return _padded(model, batch)
        inputs = {"input_ids": batch.tokens.T, "position_ids": batch.positions[None]}
        hidden = model.base_model(**inputs, use_cache=False, packed_pairs=batch)[0]
        head = model.get_output_embeddings()
        return log_probabilities(hidden[0, batch.sources], head, batch.targets[:, 0])

    @torch.no_grad()
    def find_shortcuts(self, device: torch.device, tolerance: float) -> bool:
        model, config = self.model, self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        is_plain = kinds <= {"full_attention", "sliding_attention"} and not _has_caps(config)
        if not (is_plain and getattr(model, "_supports_attention_backend", False)):
            return False
        # Whatever else a model does with its positions or its logits shows in a trial.
        text = "One two three four five six seven eight nine ten. " * 3
        words = self._tokenizer.text(text, ends=False)[: max(8, min(24, self.context))]
        pairs = [Pair(*map(as_tokens, (words[:n], words[n:], words[:n:-1]))) for n in (5, 2)]
        results, trial = [], Batch(pairs, 1, device)
        for packed in (False, True):
            self.take_shortcuts(packed)
            results.append(self(trial))
        window = getattr(config, "sliding_window", None)
        has_window = window and window < self.context and kinds != {"full_attention"}
        gap = (results[0] - results[1]).abs().mean()
        return bool(gap < tolerance) and (not has_window or window in trial.windows)

    def take_shortcuts(self, allowed: bool) -> None:
        self._is_packed = allowed
        if self.model.config._attn_implementation != (
            name := _PACKED if allowed else self._own_attention
        ):
            self.model.set_attn_implementation(name)

    def export_extras(self, folder: Path) -> None:
        self.take_shortcuts(False)
        self.model.config.save_pretrained(folder)
        self._tokenizer.inner.save_pretrained(folder)
        if (
            self.weights_folder
            and (path := self.weights_folder / "generation_config.json").exists()
        ):
            (folder / path.name).write_bytes(path.read_bytes())


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    sliding_window: int | None = None,
    packed_pairs: Batch | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    if packed_pairs is None:  # the model has not passed them on, and will fail its trial
        return torch.full_like(query, torch.nan).transpose(1, 2).contiguous(), None
    return packed_pairs.attend(query, key, value, sliding_window, scaling).transpose(
        1, 2
    ).contiguous(), None


transformers.AttentionInterface.register(_PACKED, _attend)


def _padded(model: Any, batch: Batch) -> torch.Tensor:
    """Any causal model can do this. Padding comes last, so it needs no mask."""
    parts = batch.tokens[:, 0].split(batch.spans)
    rows = [(parts[n - n % 3], parts[n]) for n in range(len(parts)) if n % 3]
    inputs = nn.utils.rnn.pad_sequence([torch.cat(row) for row in rows], batch_first=True)
    mask = torch.ones_like(inputs)
    logits = model(input_ids=inputs, attention_mask=mask, use_cache=False).logits
    scored = [
        own[len(prompt) - 1 :][: len(side) + 1]
        for own, (prompt, side) in zip(logits, rows, strict=True)
    ]
    return -nn.functional.cross_entropy(
        torch.cat(scored).float(), batch.targets[:, 0], reduction="none"
    )


def _has_caps(config: Any) -> bool:
    """They change only large values, which a short trial may not reach."""
    return any(value for name, value in config.to_dict().items() if "softcap" in name)


def _is_whole(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"].values() if index.exists() else ()
    names = ("config.json", "tokenizer_config.json", *(shards or ["model.safetensors"]))
    return all((folder / name).exists() for name in names)


@contextlib.contextmanager
def _without_weights() -> Iterator[None]:
    """Unlike the meta device, this keeps the buffers that a model computes as it is built."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None  # it is being tied
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{problem} ({str(error).strip().partition(chr(10))[0][:300]})") from None
