"""Reads `--name=value` or `--name value`, with underscores or hyphens, and the file of --config."""

import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from elasticd.trainer.dpo.config import TINY_PRESET, DPOConfig
from elasticd.trainer.dpo.errors import InputError, explain_read_errors

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20
_CASE_INSENSITIVE_FLAGS = (
    "loss_type",
    "sharding_strategy",
    "activation_f",
    "attention_type",
    "dtype",
)
_ALIASES = {"t_text": "max_prompt_length", "t_audio": "max_completion_length"}
_MAY_BE_EMPTY = ("master_addr", "master_port")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp32": "float32"}


def parse_flags(argv: Sequence[str]) -> DPOConfig:
    if "--help" in argv or "-h" in argv:
        print(format_usage())
        raise SystemExit(0)
    values = _read_flags(list(argv))
    if "config" in values:
        values = _read_config_file(Path(values.pop("config"))) | values
    values = {name: _normalize_value(name, value) for name, value in values.items()}
    # A launcher's variables make these two idle, so a script may well leave them empty.
    for name in _MAY_BE_EMPTY:
        if values.get(name) in (None, ""):
            values.pop(name, None)
    try:
        return DPOConfig.model_validate(values)
    except ValidationError as invalid:
        raise InputError("; ".join(map(_format_validation_error, invalid.errors()))) from None


def format_usage() -> str:
    lines = ["usage: elasticd run [OPTIONS] -m elasticd.trainer.dpo [--NAME VALUE]...\n"]
    lines.append(f"  --{'config':<28}a TOML or YAML file with any of these; flags override it")
    for name, field in DPOConfig.model_fields.items():
        default = "required" if field.is_required() else f"default: {field.default}"
        default += f"; tiny: {TINY_PRESET[name]}" if name in TINY_PRESET else ""
        shown = "" if field.default is None else f" ({default})"
        lines.append(f"  --{name:<28}{field.description}{shown}")
    return "\n".join(lines)


def _read_flags(words: list[str]) -> dict[str, Any]:
    values = {}
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise InputError(f"{word!r} belongs to no flag: write --NAME VALUE (see --help)")
        flag, has_value, value = word[2:].partition("=")
        name = flag if flag == "config" else _resolve_flag_name(flag, "flag --")
        if has_value:
            values[name] = value
        elif words and not words[0].startswith("--"):
            values[name] = words.pop(0)
        elif name != "config" and DPOConfig.model_fields[name].annotation in (bool, bool | None):
            values[name] = "True"
        else:
            values[name] = ""
        if not values[name] and name not in _MAY_BE_EMPTY:
            raise InputError(f"--{flag} needs a value")
    return values


def _read_config_file(path: Path) -> dict[str, Any]:
    import yaml

    with explain_read_errors(path), path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MiB: is it the right file for --config?")
    is_toml = path.suffix.lower() == ".toml"
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values = tomllib.loads(text) if is_toml else yaml.safe_load(text) or {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is not {'TOML' if is_toml else 'YAML'}: {cause}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must give names and values, as in max_iters: 100")
    values = {
        _resolve_flag_name(str(key), f"key in {path}: "): value for key, value in values.items()
    }
    if values.get("preload_checkpoint") is None:  # a key left empty does not ask for random weights
        values.pop("preload_checkpoint", None)
    return values


def _resolve_flag_name(word: str, kind: str) -> str:
    name = word.strip().lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in DPOConfig.model_fields:
        near = get_close_matches(name, [*DPOConfig.model_fields, *_ALIASES], n=1)
        mend = f"did you mean --{near[0]}?" if near else "see --help"
        raise InputError(f"unknown {kind}{word}: {mend}")
    return name


def _normalize_value(name: str, value: Any) -> Any:
    if value == "None":
        return None
    if name == "model" and str(value).lower() == "tiny":
        return "tiny"
    if name == "ignore_columns" and isinstance(value, list):
        return ",".join(map(str, value))
    if name in _CASE_INSENSITIVE_FLAGS and isinstance(value, str):
        return _DTYPE_ALIASES.get(value.lower(), value.lower())
    return value


def _format_validation_error(error: Any) -> str:
    if not error["loc"]:
        return str(error["msg"]).removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"--{error['loc'][0]} is required"
    if error["input"] is None:
        name = error["loc"][0]
        fix = "give 0 for no limit" if name == "grad_clip" else "give a value"
        return f"--{name} cannot be None or empty: {fix}, or leave it out for its default"
    value = error["input"] if isinstance(error["input"], str | int | float) else "..."
    return f"--{error['loc'][0]} {value}: {error['msg'].replace('Input', 'it', 1)}"
