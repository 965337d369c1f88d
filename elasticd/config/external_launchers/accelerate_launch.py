"""Applies the config file and the flags of `accelerate launch` to the user's settings.

Accelerate imports torch, so `accelerate_query.py` asks it in another process.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from elasticd.agent.core.model import replace
from elasticd.agent.external_checkpoints.resume_args import flag_value
from elasticd.config import interpreter
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError

_QUERY_SCRIPT = str(Path(__file__).with_name("accelerate_query.py"))
_DEFAULT_PORT = 29500
_MAX_PROBLEM_CHARS = 600
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_TRAINING_VARIABLE = re.compile(r"(ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM)_\w+")
_NODE_SPECIFIC_VARIABLE = re.compile(r"\w+_(FILE|PATH|DIR|AFFINITY|DS_FIELDS|LOG_LEVEL)")


class AccelerateLaunch(msgspec.Struct, frozen=True):
    """How `accelerate launch` would start the workers, or why it would not."""

    config_file: str | None = None
    variables: dict[str, str] = {}  # those that Accelerate adds or changes
    processes: int = 1  # on all machines together
    machines: int = 1
    machine_rank: int = 0
    address: str | None = None
    port: int | None = None
    backend: str = "static"
    problem: str = ""
    lacks_accelerate: bool = False


class AppliedLaunch(NamedTuple):
    settings: UserSettings
    variables: Mapping[str, str] = {}
    warnings: tuple[str, ...] = ()


def apply_launch(settings: UserSettings, python: str, env: Mapping[str, str]) -> AppliedLaunch:
    """Asks Accelerate, if the settings have its config file or any of its flags.

    The default config file is therefore never read for a command line that torchrun accepts.
    """
    if settings.accelerate_config is None and not settings.accelerate_args:
        default = find_default_config(env) if settings.profile == "accelerate" else None
        option = settings.names["accelerate_config"]
        warning = f"{default} is not read: to use it, name it with {option}"
        return AppliedLaunch(settings, warnings=(warning,) if default else ())
    return merge_launch(settings, _ask_accelerate(settings, python, env), env)


def shared_variables(
    variables: Mapping[str, str], env: Mapping[str, str]
) -> tuple[tuple[str, str], ...]:
    """Returns the variables that decide how Accelerate trains, if it has been asked for any."""
    return tuple(
        (name, value)
        for name, value in sorted({**env, **variables}.items() if variables else ())
        if _TRAINING_VARIABLE.fullmatch(name) and not _NODE_SPECIFIC_VARIABLE.fullmatch(name)
    )


def find_default_config(env: Mapping[str, str]) -> str | None:
    """Returns the file that `accelerate launch` reads without `--config_file`, if it exists."""
    home = env.get("HF_HOME", os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    path = os.path.join(os.path.expanduser(home), "accelerate", "default_config.yaml")
    return path if os.path.isfile(path) else None


def merge_launch(
    settings: UserSettings, launch: AccelerateLaunch, env: Mapping[str, str]
) -> AppliedLaunch:
    """Fills in the settings that neither the user nor the platform has chosen."""
    source = launch.config_file or "Accelerate's flags"
    variables, warnings = dict(launch.variables), []
    if launch.config_file and settings.accelerate_config is None:
        warnings.append(f"using Accelerate's default config file, {launch.config_file}")
    if _VISIBLE_GPUS in variables and not _may_choose_gpus(settings, launch, env):
        warnings.append(
            f"gpu_ids in {source} has no effect, since {_VISIBLE_GPUS} is {env[_VISIBLE_GPUS]!r}"
        )
        del variables[_VISIBLE_GPUS]
    if not 0 < launch.machines <= launch.processes:
        raise UsageError(
            f"{source}: num_processes is {launch.processes} and num_machines is "
            f"{launch.machines}: give 1 or more machines, and the processes of all of them together"
        )
    defaults: dict[str, tuple[str, Any]] = {}
    if _is_open(settings, "nproc_per_node"):
        defaults["nproc_per_node"] = ("num_processes", str(launch.processes // launch.machines))
    defaults |= _rendezvous_defaults(settings, launch, source)
    names = {name: f"{key} in {source}" for name, (key, _) in defaults.items()}
    values = {name: value for name, (_, value) in defaults.items()}
    settings = replace(settings, names={**settings.names, **names}, **values)
    return AppliedLaunch(settings, variables, tuple(warnings))


def _may_choose_gpus(
    settings: UserSettings, launch: AccelerateLaunch, env: Mapping[str, str]
) -> bool:
    """Returns False if the file's `gpu_ids` would leave the GPUs that this job was given."""
    if _VISIBLE_GPUS not in env or _has_flag(settings, "--gpu_ids"):
        return True
    chosen, visible = (
        set(variables[_VISIBLE_GPUS].replace(" ", "").split(","))
        for variables in (launch.variables, env)
    )
    return chosen <= visible and _VISIBLE_GPUS not in settings.env


def _rendezvous_defaults(
    settings: UserSettings, launch: AccelerateLaunch, source: str
) -> dict[str, tuple[str, Any]]:
    """Returns Accelerate's name and the value for each setting that is taken from it."""
    takes_count = _is_open(settings, "nnodes")
    nnodes = str(launch.machines if takes_count else settings.nnodes)
    if settings.standalone or nnodes in ("1", "1:1"):
        return {}
    defaults: dict[str, tuple[str, Any]] = {}
    if takes_count:
        defaults["nnodes"] = ("num_machines", nnodes)
    has_address = settings.rdzv_endpoint or "master_addr" in settings.given
    backend = settings.rdzv_backend
    if "master_addr" not in settings.given and _is_open(settings, "rdzv_backend"):
        backend = launch.backend
        if backend != settings.rdzv_backend:
            defaults["rdzv_backend"] = ("rdzv_backend", backend)
    # With another backend, all machines often share one file, whose rank then means nothing.
    if settings.node_rank is None and (
        backend == "static" or _has_flag(settings, "--machine_rank")
    ):
        defaults["node_rank"] = ("machine_rank", launch.machine_rank)
    if settings.master_port is None and launch.port:
        defaults["master_port"] = ("main_process_port", launch.port)
    if has_address or backend == "kubernetes":
        return defaults
    if not launch.address:
        raise UsageError(
            f"{source}: a job of {nnodes} machines needs an address: give main_process_ip or "
            f"{settings.names['rdzv_endpoint']}"
        )
    port = settings.master_port or launch.port or _DEFAULT_PORT
    return defaults | {"rdzv_endpoint": ("main_process_ip", (f"{launch.address}:{port}",))}


def _is_open(settings: UserSettings, name: str) -> bool:
    """Returns whether the setting was neither given, nor derived from several tasks or nodes."""
    return name not in settings.given and str(getattr(settings, name)) in ("1", "1:1", "static")


def _has_flag(settings: UserSettings, flag: str) -> bool:
    return flag_value(list(map(str, settings.accelerate_args)), flag) is not None


def _ask_accelerate(
    settings: UserSettings, python: str, env: Mapping[str, str]
) -> AccelerateLaunch:
    names = settings.names
    flags = list(map(str, settings.accelerate_args))
    if settings.accelerate_config is not None:
        flags.insert(0, f"--config_file={_check_config_file(settings)}")
    workers = "0" if _is_open(settings, "nproc_per_node") else str(settings.nproc_per_node).strip()
    # The devices can be counted only after `gpu_ids` is known. Until then, they are "several".
    args = [_QUERY_SCRIPT, workers if workers.isdecimal() else "2", *flags]
    directory = Path(settings.directory) if settings.directory else None
    answer = interpreter.run_python(names["python"], python, args, env, directory)
    try:
        launch = msgspec.json.decode(answer, type=AccelerateLaunch, strict=False)
    except msgspec.DecodeError as error:
        launch = AccelerateLaunch(problem=f"a count, rank or address is not valid ({error})")
    if launch.lacks_accelerate:
        raise UsageError(
            f"{python} needs Accelerate to read its config file and flags: run `pip install "
            f"accelerate` there, or choose another interpreter with {names['python']}"
        )
    if launch.problem:
        problem = " ".join(launch.problem.split())[:_MAX_PROBLEM_CHARS]
        given = settings.accelerate_config or "Accelerate's flags"
        raise UsageError(f"cannot launch with {given}: {problem}")
    return launch


def _check_config_file(settings: UserSettings) -> str:
    setting, path = settings.names["accelerate_config"], settings.accelerate_config or ""
    if path.endswith(".toml"):
        raise UsageError(
            f"{setting} takes Accelerate's YAML, not {path}: run a TOML file with "
            "`elasticd serve --config FILE`"
        )
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise UsageError(
            f"{setting}: there is no file {path!r} (looked from {os.getcwd()}): correct the path, "
            "or write the file with `accelerate config`"
        )
    return path
