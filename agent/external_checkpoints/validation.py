"""Decides whether a trainer could resume from a file or directory. All functions block.

The rules follow what each framework's own loading code needs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.external_checkpoints import accelerate_folders, file_formats
from elasticd.agent.external_checkpoints.layouts import parse_step
from elasticd.agent.spec import CheckpointLayout, Framework

TENSOR_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".tar")
_CHECKED_SUFFIXES = (*TENSOR_SUFFIXES, "config.json", "index.json", "trainer_state.json")
_MAX_FILES_READ = 8  # in one checkpoint, in search of an optimizer's state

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
    """The most that a checkpoint is known to hold. The numbers are stored in run markers."""

    UNKNOWN = 0
    WEIGHTS = 1
    OPTIMIZER = 2


@dataclass(frozen=True)
class ValidationResult:
    step: int | None = None
    world_size: int | None = None  # set if the checkpoint fits only this world size
    is_step_certain: bool = True  # a number in a file's name may count something else
    content: CheckpointContent = CheckpointContent.OPTIMIZER
    defect: CheckpointDefect | None = None
    problem: str = ""  # describes the defect to the user


def validate(path: Path, layout: CheckpointLayout) -> ValidationResult:
    """Validates a checkpoint. A read error is raised, because it does not show a defect."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    framework = layout.framework or _detect_framework(path, files)
    if framework is Framework.ACCELERATE:
        return _validate_accelerate(path, files, layout.marker)
    if framework is Framework.DEEPSPEED and not _has_deepspeed_state_file(path, files):
        return _not_a_checkpoint("it has no DeepSpeed model states")
    if problem := _find_corruption(path, files, layout.marker):
        return _incomplete(problem)
    result = _VALIDATORS[framework](path, files) if framework else _validate_generic(path, files)
    if result.defect and layout.framework is None:
        # `--checkpoint-glob` may have matched an exported model, which must not be renamed.
        return replace(result, defect=CheckpointDefect.WEIGHTS_ONLY)
    if result.step is not None:
        return result
    is_certain = framework in (Framework.HUGGING_FACE, Framework.MEGATRON) or "step" in path.name
    return replace(result, step=parse_step(path.name), is_step_certain=is_certain)


def _detect_framework(path: Path, files: Sequence[Path]) -> Framework | None:
    """Detects the framework of a checkpoint that `--checkpoint-glob` has matched."""
    names = {file.name for file in files if file.parent == path}
    if "training_args.bin" in names:
        return Framework.HUGGING_FACE
    if any(_DEEPSPEED_MODEL.fullmatch(name) for name in names):
        return Framework.DEEPSPEED
    is_ckpt_file = path.suffix == ".ckpt" and path.is_file()
    if is_ckpt_file and file_formats.read_pickled_values(path, ["pytorch-lightning_version"]):
        return Framework.LIGHTNING
    return None


def _find_corruption(path: Path, files: Sequence[Path], marker: str | None) -> str | None:
    """Describes a missing or truncated file. `marker` is the value of `--checkpoint-marker`."""
    if not path.is_dir():
        return None if file_formats.is_complete(path) else "it is truncated"
    names = {file.name for file in files}
    if marker and not (marker in names or (path / marker).exists()):
        return f"it has no {marker}"
    if not files or "checkpoint-is-incomplete.txt" in names:
        return "it was not finished"
    for directory in sorted({file.parent for file in files if file.suffix == ".distcp"}):
        if not any(directory.glob("*.metadata")):
            return f"it has no {(directory / '.metadata').relative_to(path)}"
    for file in files:
        is_json_marker = file.name == marker and file.suffix == ".json"
        is_checked = is_json_marker or file.name.endswith(_CHECKED_SUFFIXES)
        if is_checked and not file_formats.is_complete(file):
            return f"{file.relative_to(path)} is truncated"
        if file.name.endswith(".index.json"):
            missing = file_formats.read_shard_names(file) - names
            if missing:
                return f"it has no {min(missing)}"
    return None


def names_training_call(path: Path) -> bool:
    """Returns whether our callback has noted which call of `Trainer.train` saved the checkpoint."""
    return b'"elasticd_training_call"' in (path / "trainer_state.json").read_bytes()


def _validate_hugging_face(path: Path, files: Sequence[Path]) -> ValidationResult:
    """Requires an optimizer and a scheduler, without which the Trainer silently uses new ones."""
    if not path.is_dir():
        return _not_a_checkpoint("it is not a directory")
    names = {file.relative_to(path).parts[0] for file in files}
    if "trainer_state.json" not in names:
        return _incomplete("it has no trainer_state.json")
    if any(name.startswith("global_step") for name in names):
        return replace(_validate_wrapped_deepspeed(path, files), step=None)
    has_adapter = any(file.name.startswith("adapter_model.") for file in files)
    if not (has_adapter or any(map(_HUGGING_FACE_WEIGHTS.fullmatch, names))):
        return _incomplete("it has no model weights")
    if not ("scheduler.pt" in names and any(map(_HUGGING_FACE_OPTIMIZER.fullmatch, names))):
        return _weights_only("it has no optimizer state, as with --save_only_model")
    return ValidationResult()


def _validate_lightning(path: Path, files: Sequence[Path]) -> ValidationResult:
    """Validates a single file, or a sharded directory with the Trainer's state in one file."""
    result = ValidationResult()
    state_file = path
    if models := [file for file in files if _DEEPSPEED_MODEL.fullmatch(file.name)]:
        result = _validate_wrapped_deepspeed(path, files)
        state_file = models[0]
    elif path.is_dir():
        state_file = path / "meta.pt"
        if state_file not in files:
            return _incomplete("it has no meta.pt")
    if result.defect:
        return result
    values = file_formats.read_pickled_values(state_file, _LIGHTNING_KEYS)
    if "pytorch-lightning_version" not in values:
        return _weights_only("Lightning's Trainer did not save it")
    # A full checkpoint has `lr_schedulers` before `hyper_parameters`. A later key of that name is
    # one of the model's own settings.
    sections = [key for key in values if key in ("lr_schedulers", "hyper_parameters")]
    if sections[:1] != ["lr_schedulers"]:
        return _weights_only("it has no optimizer state, as with save_weights_only=True")
    return replace(result, step=_get_int(values, "global_step"))


def _validate_accelerate(path: Path, files: Sequence[Path], marker: str | None) -> ValidationResult:
    """Validates a folder of `save_state`. Its step stays None unless it is really known."""
    if not path.is_dir():
        return _not_a_checkpoint("it is not a directory")
    names = {file.relative_to(path).parts[0] for file in files}
    if not accelerate_folders.is_state_folder(path, names):
        if any(name.endswith(TENSOR_SUFFIXES) for name in names):
            return _weights_only("it has a model, but not the other files of save_state")
        return _not_a_checkpoint("save_state did not write it")
    problem = _find_corruption(path, files, marker)
    if problem := problem or accelerate_folders.find_missing_part(path, names):
        return _incomplete(problem)
    result = ValidationResult()
    if any(_DEEPSPEED_MODEL.fullmatch(file.name) for file in files):
        result = _validate_deepspeed(path, files)
    elif not any(name.startswith("optimizer") for name in names):
        result = _weights_only("it has no optimizer state: pass the optimizer to prepare()")
    return replace(result, step=accelerate_folders.read_step(path))


def _validate_wrapped_deepspeed(path: Path, files: Sequence[Path]) -> ValidationResult:
    """Validates a DeepSpeed save inside a checkpoint of Lightning or the Hugging Face Trainer."""
    if path / "latest" not in files:
        return _incomplete("it has no file named latest")
    return _validate_deepspeed(path, files)


def _validate_deepspeed(path: Path, files: Sequence[Path]) -> ValidationResult:
    """Checks the ZeRO shards against the number of ranks that the model states give."""
    models = [file for file in files if _DEEPSPEED_MODEL.fullmatch(file.name)]
    if not models:
        return _incomplete("it has no model states")
    values = file_formats.read_pickled_values(models[0], _DEEPSPEED_KEYS)
    shards = {name.groups() for file in files if (name := _ZERO_SHARD.search(file.name))}
    ranks = len({rank for rank, _ in shards})
    needed = _get_int(values, "dp_world_size") or 0
    if shards and ranks < needed:
        return _incomplete(f"it has {ranks} of {needed} ZeRO shards")
    is_stage_3 = any(file.name.startswith("zero_") for file in models)
    if is_stage_3 and len(models) < len(shards):
        return _incomplete(f"it has {len(models)} of {len(shards)} model states")
    has_optimizer_files = any(file.name.endswith("optim_states.pt") for file in files)
    if values.get("optimizer") is None and not has_optimizer_files:
        return _weights_only("it has no optimizer state or ZeRO shards")
    return ValidationResult(_get_int(values, "global_steps"), world_size=len(shards) or None)


def _validate_megatron(path: Path, files: Sequence[Path]) -> ValidationResult:
    """Validates a distributed checkpoint, or one with a directory per model-parallel rank."""
    if empty := set(path.glob("mp_rank_*")) - {file.parent for file in files}:
        return _incomplete(f"{min(empty).name} is empty")
    states = sorted(path.glob("mp_rank_*/model_*.pt"))
    has_metadata = path / "metadata.json" in files or path / ".metadata" in files
    if not (states or has_metadata):
        return _incomplete("it has neither a model file nor metadata.json")
    arguments_file = states[0] if states else path / "common.pt"
    arguments = file_formats.read_pickled_values(arguments_file, ["no_save_optim"])
    # Recent releases store the arguments among the tensors, and write a copy as YAML.
    is_off_in_yaml = file_formats.contains_bytes(path / "run_config.yaml", b" save_optim: false")
    if arguments.get("no_save_optim") is True or is_off_in_yaml:
        return _weights_only("it has no optimizer state, as with --no-save-optim")
    return ValidationResult()


def _validate_generic(path: Path, files: Sequence[Path]) -> ValidationResult:
    """Reports what the checkpoint holds. Only the script knows whether that is enough."""
    archives = [file for file in files if file.suffix in TENSOR_SUFFIXES or file == path]
    archives = [file for file in archives[:_MAX_FILES_READ] if file_formats.is_zip_archive(file)]
    # Every torch optimizer's state has `param_groups`.
    values = [
        file_formats.read_pickled_values(file, ["global_step", "param_groups"]) for file in archives
    ]
    step = _get_int(values[0], "global_step") if archives == [path] else None
    has_optimizer_file = any("optim" in str(file.relative_to(path)) for file in files)
    is_in_dcp_metadata = any(
        file_formats.contains_bytes(file, b"param_groups")
        for file in files
        if file.name == ".metadata"
    )
    if has_optimizer_file or is_in_dcp_metadata or any("param_groups" in found for found in values):
        return ValidationResult(step)
    has_tensors = archives or any(file.suffix in TENSOR_SUFFIXES for file in files)
    return ValidationResult(
        step, content=CheckpointContent.WEIGHTS if has_tensors else CheckpointContent.UNKNOWN
    )


_VALIDATORS = {
    Framework.HUGGING_FACE: _validate_hugging_face,
    Framework.LIGHTNING: _validate_lightning,
    Framework.DEEPSPEED: _validate_deepspeed,
    Framework.MEGATRON: _validate_megatron,
}


def _has_deepspeed_state_file(path: Path, files: Sequence[Path]) -> bool:
    names = (file.name for file in files if file.parent == path)
    return any(name.endswith(("model_states.pt", "optim_states.pt")) for name in names)


def _get_int(values: Mapping[str, object], key: str) -> int | None:
    value = values.get(key)
    return value if isinstance(value, int) else None


def _incomplete(problem: str) -> ValidationResult:
    return ValidationResult(defect=CheckpointDefect.INCOMPLETE, problem=problem)


def _weights_only(problem: str) -> ValidationResult:
    return ValidationResult(defect=CheckpointDefect.WEIGHTS_ONLY, problem=problem)


def _not_a_checkpoint(problem: str) -> ValidationResult:
    return ValidationResult(defect=CheckpointDefect.NOT_A_CHECKPOINT, problem=problem)
