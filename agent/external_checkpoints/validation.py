"""Judges whether a trainer could resume from a file or folder. All of it blocks.

The rules follow what each framework's own loading code needs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.external_checkpoints import file_formats
from elasticd.agent.external_checkpoints.layouts import parse_step
from elasticd.agent.spec import CheckpointLayout, Framework

TENSOR_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".tar")
_CHECKED_SUFFIXES = (*TENSOR_SUFFIXES, "config.json", "index.json", "trainer_state.json")
_MAX_FILES_READ = 8  # of a folder, in search of an optimizer's state

_HUGGING_FACE_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(_fsdp.*|\.safetensors.*|\.bin.*)")
_HUGGING_FACE_OPTIMIZER = re.compile(r"(rank\d+-of-\d+-)?optimizer.*")
_LIGHTNING_KEYS = ("global_step", "pytorch-lightning_version", "lr_schedulers", "hyper_parameters")
_DEEPSPEED_KEYS = ("optimizer", "global_steps", "dp_world_size")
_DEEPSPEED_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")
_ZERO_SHARD = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")


class CheckpointDefect(Enum):
    INCOMPLETE = auto()  # the save was interrupted, or a file was lost
    WEIGHTS_ONLY = auto()  # it is complete, but training cannot continue from it
    NOT_A_CHECKPOINT = auto()


class CheckpointContent(IntEnum):
    """The most that a checkpoint is known to hold. The numbers are stored in claims."""

    UNKNOWN = 0
    WEIGHTS = 1
    OPTIMIZER = 2


@dataclass(frozen=True)
class ValidationResult:
    step: int | None = None
    world_size: int | None = None  # the only one that it fits
    is_step_certain: bool = True  # a number in a file's name may count something else
    content: CheckpointContent = CheckpointContent.OPTIMIZER
    defect: CheckpointDefect | None = None
    problem: str = ""  # the flaw in words


def validate(path: Path, layout: CheckpointLayout) -> ValidationResult:
    """Raises OSError if a file cannot be read, since that says nothing about the checkpoint."""
    inner = sorted(one for one in path.rglob("*") if one.is_file()) if path.is_dir() else [path]
    framework = layout.framework or _detect_framework(path, inner)
    if framework is Framework.DEEPSPEED and not any(
        _is_deepspeed_state_file(file, path) for file in inner
    ):
        return ValidationResult(
            defect=CheckpointDefect.NOT_A_CHECKPOINT, problem="it has no DeepSpeed model states"
        )
    if problem := _find_corruption(path, inner, layout.marker):
        return _incomplete(problem)
    contents = _VALIDATORS[framework](path, inner) if framework else _validate_generic(path, inner)
    if contents.defect and layout.framework is None:
        return replace(
            contents, defect=CheckpointDefect.WEIGHTS_ONLY
        )  # it may be an export, so it is left as is
    if contents.step is not None:
        return contents
    is_certain = framework in (Framework.HUGGING_FACE, Framework.MEGATRON) or "step" in path.name
    return replace(contents, step=parse_step(path.name), is_step_certain=is_certain)


def _detect_framework(path: Path, inner: Sequence[Path]) -> Framework | None:
    """Finds the framework of a checkpoint that `--checkpoint-glob` has matched."""
    names = {file.name for file in inner if file.parent == path}
    if "training_args.bin" in names:
        return Framework.HUGGING_FACE
    if any(_DEEPSPEED_MODEL.fullmatch(name) for name in names):
        return Framework.DEEPSPEED
    version = "pytorch-lightning_version"
    if (
        path.suffix == ".ckpt"
        and path.is_file()
        and file_formats.read_pickled_values(path, [version])
    ):
        return Framework.LIGHTNING
    return None


def _find_corruption(path: Path, inner: Sequence[Path], marker: str | None) -> str | None:
    if not path.is_dir():
        return None if file_formats.is_complete(path) else "it is cut short"
    names = {file.name for file in inner}
    if marker and not (marker in names or (path / marker).exists()):
        return f"it has no {marker}"
    if not inner or "checkpoint-is-incomplete.txt" in names:
        return "it was not finished"
    for folder in sorted({file.parent for file in inner if file.suffix == ".distcp"}):
        if not any(folder.glob("*.metadata")):
            return f"it has no {(folder / '.metadata').relative_to(path)}"
    for file in inner:
        is_checked = file.name.endswith(_CHECKED_SUFFIXES) or (
            file.name == marker and file.suffix == ".json"
        )
        if is_checked and not file_formats.is_complete(file):
            return f"{file.relative_to(path)} is cut short"
        if file.name.endswith(".index.json") and (
            lost := file_formats.read_shard_names(file) - names
        ):
            return f"it has no {min(lost)}"
    return None


def _validate_hugging_face(path: Path, inner: Sequence[Path]) -> ValidationResult:
    """Without an optimizer and a scheduler, the Trainer resumes quietly with new ones."""
    if not path.is_dir():
        return ValidationResult(
            defect=CheckpointDefect.NOT_A_CHECKPOINT, problem="it is not a folder"
        )
    names = {file.relative_to(path).parts[0] for file in inner}
    if "trainer_state.json" not in names:
        return _incomplete("it has no trainer_state.json")
    if any(name.startswith("global_step") for name in names):
        return replace(_validate_wrapped_deepspeed(path, inner), step=None)
    has_adapter = any(file.name.startswith("adapter_model.") for file in inner)
    if not (has_adapter or any(map(_HUGGING_FACE_WEIGHTS.fullmatch, names))):
        return _incomplete("it has no model weights")
    if not ("scheduler.pt" in names and any(map(_HUGGING_FACE_OPTIMIZER.fullmatch, names))):
        return _weights_only("--save_only_model")
    return ValidationResult()


def _validate_lightning(path: Path, inner: Sequence[Path]) -> ValidationResult:
    """A sharded checkpoint is a folder, with the Trainer's own state in one of its files."""
    contents, state = ValidationResult(), path
    if models := [file for file in inner if _DEEPSPEED_MODEL.fullmatch(file.name)]:
        contents, state = _validate_wrapped_deepspeed(path, inner), models[0]
    elif path.is_dir():
        state = path / "meta.pt"
        contents = contents if state in inner else _incomplete("it has no meta.pt")
    if contents.defect:
        return contents
    values = file_formats.read_pickled_values(state, _LIGHTNING_KEYS)
    if "pytorch-lightning_version" not in values:
        return ValidationResult(
            defect=CheckpointDefect.WEIGHTS_ONLY, problem="Lightning's Trainer did not save it"
        )
    # A key of this name after `hyper_parameters` is one of the model's own settings.
    sections = [key for key in values if key in ("lr_schedulers", "hyper_parameters")]
    if sections[:1] != ["lr_schedulers"]:
        return _weights_only("save_weights_only=True")
    return replace(contents, step=_get_int(values, "global_step"))


def _validate_wrapped_deepspeed(path: Path, inner: Sequence[Path]) -> ValidationResult:
    """Lightning and the Hugging Face Trainer have DeepSpeed save into a folder of their own."""
    if path / "latest" not in inner:
        return _incomplete("it has no file named latest")
    return _validate_deepspeed(path, inner)


def _validate_deepspeed(path: Path, inner: Sequence[Path]) -> ValidationResult:
    """The model states say how many ranks have written a file."""
    models = [file for file in inner if _DEEPSPEED_MODEL.fullmatch(file.name)]
    if not models:
        return _incomplete("it has no model states")
    values = file_formats.read_pickled_values(models[0], _DEEPSPEED_KEYS)
    shards = {name.groups() for file in inner if (name := _ZERO_SHARD.search(file.name))}
    ranks, needed = len({rank for rank, _ in shards}), _get_int(values, "dp_world_size") or 0
    if shards and ranks < needed:
        return _incomplete(f"it has {ranks} of {needed} ZeRO shards")
    is_stage_3 = any(file.name.startswith("zero_") for file in models)
    if is_stage_3 and len(models) < len(shards):
        return _incomplete(f"it has {len(models)} of {len(shards)} model states")
    has_optimizer_files = any(file.name.endswith("optim_states.pt") for file in inner)
    if values.get("optimizer") is None and not has_optimizer_files:
        return ValidationResult(
            defect=CheckpointDefect.WEIGHTS_ONLY, problem="it has no optimizer state or ZeRO shards"
        )
    return ValidationResult(_get_int(values, "global_steps"), world_size=len(shards) or None)


def _validate_megatron(path: Path, inner: Sequence[Path]) -> ValidationResult:
    """It has a folder for each model-parallel rank, or is a distributed checkpoint."""
    if empty := set(path.glob("mp_rank_*")) - {file.parent for file in inner}:
        return _incomplete(f"{min(empty).name} is empty")
    states = sorted(path.glob("mp_rank_*/model_*.pt"))
    if not (states or {path / "metadata.json", path / ".metadata"} & set(inner)):
        return _incomplete("it has neither a model file nor metadata.json")
    saved_arguments = states[0] if states else path / "common.pt"
    if (
        file_formats.read_pickled_values(saved_arguments, ["no_save_optim"]).get("no_save_optim")
        is True
    ):
        return _weights_only("--no-save-optim")
    return ValidationResult()


def _validate_generic(path: Path, inner: Sequence[Path]) -> ValidationResult:
    """Only the script knows what it needs, so this reports what the checkpoint holds."""
    archives = [file for file in inner if file.suffix in TENSOR_SUFFIXES or file == path]
    archives = [file for file in archives[:_MAX_FILES_READ] if file_formats.is_zip_archive(file)]
    # Every torch optimizer's state has `param_groups`.
    values = [
        file_formats.read_pickled_values(file, ["global_step", "param_groups"]) for file in archives
    ]
    step = _get_int(values[0], "global_step") if archives == [path] else None
    is_named = any("optim" in str(file.relative_to(path)) for file in inner)
    in_dcp = any(
        file_formats.contains_bytes(f, b"param_groups") for f in inner if f.name == ".metadata"
    )
    if is_named or in_dcp or any("param_groups" in one for one in values):
        return ValidationResult(step)
    has_tensors = archives or any(file.suffix in TENSOR_SUFFIXES for file in inner)
    return ValidationResult(
        step, content=CheckpointContent.WEIGHTS if has_tensors else CheckpointContent.UNKNOWN
    )


_VALIDATORS = {
    Framework.HUGGING_FACE: _validate_hugging_face,
    Framework.LIGHTNING: _validate_lightning,
    Framework.DEEPSPEED: _validate_deepspeed,
    Framework.MEGATRON: _validate_megatron,
}


def _is_deepspeed_state_file(file: Path, folder: Path) -> bool:
    return file.parent == folder and file.name.endswith(("model_states.pt", "optim_states.pt"))


def _get_int(values: Mapping[str, object], key: str) -> int | None:
    value = values.get(key)
    return value if isinstance(value, int) else None


def _incomplete(problem: str) -> ValidationResult:
    return ValidationResult(defect=CheckpointDefect.INCOMPLETE, problem=problem)


def _weights_only(setting: str) -> ValidationResult:
    return ValidationResult(
        defect=CheckpointDefect.WEIGHTS_ONLY,
        problem=f"it has no optimizer state, as with {setting}",
    )
