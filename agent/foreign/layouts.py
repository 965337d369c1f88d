"""How each trainer lays its checkpoints out, and what a whole one has. All of it blocks."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.foreign import files

_OF_TENSORS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", "config.json", "index.json")


@dataclass(frozen=True)
class Layout:
    patterns: tuple[str, ...]
    marker: str | None = None  # a file that a whole folder has
    pointer: str | None = None  # a file beside them that names the newest: writing it commits
    points_by_step: bool = False
    counts_steps: bool = False  # the number in a name is its step


LAYOUTS = {
    "megatron": Layout(("iter_*[0-9]",), None, "latest_checkpointed_iteration.txt", True, True),
    "huggingface": Layout(("checkpoint-*[0-9]",), "trainer_state.json", counts_steps=True),
    "lightning": Layout(("*.ckpt", "checkpoints/*.ckpt", "*/*/checkpoints/*.ckpt")),
    "deepspeed": Layout(("*[0-9]",), None, "latest"),
}


@dataclass(frozen=True)
class Contents:
    step: int | None
    world_size: int | None = None  # the only one that it fits
    problem: str | None = None


def step_in(name: str) -> int | None:
    numbers = re.findall(r"\d{1,15}", name.partition("step")[2] or name)
    return int(numbers[0 if "step" in name else -1]) if numbers else None


def inspect(path: Path, layout: Layout) -> Contents:
    step = step_in(path.name)
    if not path.is_dir():
        if not files.is_whole(path):
            return Contents(step, problem="it is cut short")
        return Contents(files.numbers_in(path, ["global_step"]).get("global_step", step))
    inner = sorted(one for one in path.rglob("*") if one.is_file())
    names = {one.name for one in inner}
    needs = [layout.marker] if layout.marker else []
    needs += [".metadata"] * any(name.endswith(".distcp") for name in names)
    if missing := [name for name in needs if not (name in names or (path / name).exists())]:
        return Contents(step, problem=f"it has no {missing[0]}")
    if not inner or "checkpoint-is-incomplete.txt" in names:
        return Contents(step, problem="it was not finished")
    endings = (*_OF_TENSORS, *(name for name in needs if name.endswith(".json")))
    if cut := next((f for f in inner if f.name.endswith(endings) and not files.is_whole(f)), None):
        return Contents(step, problem=f"{cut.relative_to(path)} is cut short")
    return _with_zero(inner, step)


def pointed_at(directory: Path, layout: Layout) -> str | None:
    """The name of the folder that the pointer commits, if it names one."""
    if layout.pointer is None:
        return None
    with contextlib.suppress(FileNotFoundError), (directory / layout.pointer).open("rb") as file:
        text = file.read(255).decode(errors="replace").strip("\0 \r\n")
        is_step = layout.points_by_step and text.isdecimal()
        is_name = text.isprintable() and "/" not in text and text.strip(".")
        return f"iter_{int(text):07d}" if is_step else text if is_name else None
    return None


def _with_zero(inner: list[Path], step: int | None) -> Contents:
    """DeepSpeed's model states say how many ranks have an optimizer shard."""
    models = [file for file in inner if file.name.endswith("_model_states.pt")]
    shards = [re.search(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_optim", file.name) for file in inner]
    found = {shard.groups() for shard in shards if shard}
    if not models:
        return Contents(step, problem="it has no model states" if found else None)
    numbers = files.numbers_in(models[0], ["global_steps", "dp_world_size", "mp_world_size"])
    step, ranks = numbers.get("global_steps", step), numbers.get("dp_world_size", 0)
    if not any(file.name == "zero_to_fp32.py" for file in inner) and not found:
        return Contents(step)
    if len({rank for rank, _ in found}) < ranks:
        return Contents(step, problem=f"it has {len(found)} of {ranks} ZeRO shards")
    return Contents(step, world_size=len(found) or None)
