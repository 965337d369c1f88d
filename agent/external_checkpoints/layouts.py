"""How each framework names its checkpoints.

Megatron and DeepSpeed also keep a pointer: a small text file that names the newest checkpoint.
"""

import contextlib
import re
from pathlib import Path

from elasticd.agent.spec import CheckpointLayout, Framework

LAYOUTS = {
    "megatron": CheckpointLayout(
        ("iter_*[0-9]",), Framework.MEGATRON, pointer="latest_checkpointed_iteration.txt"
    ),
    "huggingface": CheckpointLayout(("checkpoint-*[0-9]",), Framework.HUGGING_FACE),
    "lightning": CheckpointLayout(
        ("*.ckpt", "checkpoints/*.ckpt", "version_*/checkpoints/*.ckpt", "*/*/checkpoints/*.ckpt"),
        Framework.LIGHTNING,
    ),
    "deepspeed": CheckpointLayout(("*[0-9]",), Framework.DEEPSPEED, pointer="latest"),
    "accelerate": CheckpointLayout(
        tuple(
            f"{parent}{name}*[0-9]"
            for parent in ("", "checkpoints/")
            for name in ("step_", "epoch_", "checkpoint_", "checkpoint-")
        ),
        Framework.ACCELERATE,
    ),
}
# Recent releases of Megatron read this file if it exists, and the pointer only otherwise.
MEGATRON_TRAIN_STATE = "latest_train_state.pt"


def parse_step(name: str) -> int | None:
    """Returns the first number after "step" in a checkpoint's name, or else the last number."""
    numbers = re.findall(r"\d{1,15}", name.partition("step")[2] or name)
    return int(numbers[0 if "step" in name else -1]) if numbers else None


def read_pointer(directory: Path, layout: CheckpointLayout) -> str | None:
    """Returns the name of the checkpoint that the pointer file names, if any."""
    if layout.pointer is None:
        return None
    with contextlib.suppress(FileNotFoundError), (directory / layout.pointer).open("rb") as file:
        text = file.read(255).decode(errors="replace").strip("\0 \r\n")
        if layout.framework is Framework.MEGATRON and text.isdecimal():
            return f"iter_{int(text):07d}"
        if text.isprintable() and "/" not in text and text.strip("."):
            return text
    return None


def format_pointer(name: str, layout: CheckpointLayout) -> str:
    """Returns what the pointer must contain to name this checkpoint."""
    step = parse_step(name)
    return str(step) if layout.framework is Framework.MEGATRON and step is not None else name
