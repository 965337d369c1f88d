"""Finds the checkpoint directory in a script's arguments, or in a config file that they name.

This is only a first guess for most scripts. Their callback reports where the trainer really saves.
"""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from elasticd.agent.external_checkpoints.resume_args import flag_value

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_FILE_BYTES = 1 << 20
_MAX_DEPTH = 2  # as in `trainer: {default_root_dir: ...}`


def find_directory(
    args: Sequence[str], flags: Sequence[str], working_dir: Path | None
) -> str | None:
    """Returns the value of one of the flags, or else that of a setting with a flag's name."""
    if given := flag_value(args, *flags):
        return given
    keys = {flag.lstrip("-").rpartition(".")[2] for flag in flags}
    assigned, in_files = [], []
    for arg in args if keys else ():
        name, _, value = arg.rpartition("=")
        if not arg.startswith("-") and name.lstrip("+").rpartition(".")[2] in keys:
            assigned.append(value)  # as Hydra takes it
        elif value.endswith(_CONFIG_SUFFIXES):
            in_files.append(_read_setting(Path(working_dir or "", value), keys))
    # Only the script can expand a reference such as ${name}.
    found = next(filter(None, reversed([*in_files, *assigned])), None)
    return None if not found or "${" in found or "://" in found else os.path.expanduser(found)


def _read_setting(path: Path, keys: Collection[str]) -> str | None:
    """Returns the setting's value, unless the file has several or cannot be read."""
    import yaml  # slow to import, and most jobs have no config file

    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return None
        text = path.read_text(encoding="utf-8-sig")
        # The base loader takes every value as text, and ignores the tags of other programs.
        document = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    values = set(_find_values(document, keys, _MAX_DEPTH)) - {"null", "~", ""}
    return values.pop() if len(values) == 1 else None


def _find_values(document: object, keys: Collection[str], depth: int) -> Iterator[str]:
    for key, value in document.items() if isinstance(document, dict) and depth else ():
        if key in keys and isinstance(value, str) and "\0" not in value:
            yield value
        else:
            yield from _find_values(value, keys, depth - 1)
