"""Where each trainer keeps its checkpoints, and how it names the newest. All of it blocks."""

import contextlib
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class Framework(str, Enum):
    MEGATRON = "megatron"
    HUGGING_FACE = "huggingface"
    LIGHTNING = "lightning"
    DEEPSPEED = "deepspeed"


@dataclass(frozen=True)
class Layout:
    patterns: tuple[str, ...]
    framework: Framework | None = None
    marker: str | None = None  # a file that a complete folder has
    pointer: str | None = None  # a file beside them that names the newest: writing it commits


LAYOUTS = {
    "megatron": Layout(
        ("iter_*[0-9]",), Framework.MEGATRON, pointer="latest_checkpointed_iteration.txt"
    ),
    "huggingface": Layout(("checkpoint-*[0-9]",), Framework.HUGGING_FACE),
    "lightning": Layout(
        ("*.ckpt", "checkpoints/*.ckpt", "*/*/checkpoints/*.ckpt"), Framework.LIGHTNING
    ),
    "deepspeed": Layout(("*[0-9]",), Framework.DEEPSPEED, pointer="latest"),
}
# Recent releases of Megatron read this file if it exists, and the pointer only otherwise.
MEGATRON_TRAIN_STATE = "latest_train_state.pt"


def step_in(name: str) -> int | None:
    numbers = re.findall(r"\d{1,15}", name.partition("step")[2] or name)
    return int(numbers[0 if "step" in name else -1]) if numbers else None


def pointed_at(directory: Path, layout: Layout) -> str | None:
    """Returns the name of the folder that the pointer commits, if it names one."""
    if layout.pointer is None:
        return None
    with contextlib.suppress(FileNotFoundError), (directory / layout.pointer).open("rb") as file:
        text = file.read(255).decode(errors="replace").strip("\0 \r\n")
        if layout.framework is Framework.MEGATRON and text.isdecimal():
            return f"iter_{int(text):07d}"
        if text.isprintable() and "/" not in text and text.strip("."):
            return text
    return None


def pointer_text(name: str, layout: Layout) -> str:
    """Returns what the pointer must contain to name that folder."""
    step = step_in(name)
    return str(step) if layout.framework is Framework.MEGATRON and step is not None else name
