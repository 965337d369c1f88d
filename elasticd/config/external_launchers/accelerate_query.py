"""A script that prints, as JSON, how `accelerate launch` would start its workers.

    accelerate_query.py WORKERS [FLAG...]

WORKERS is the number on each machine, or 0 to leave that to Accelerate. The script runs in the
job's interpreter, which may be Python 3.9 and may lack elasticd. It runs Accelerate's own launch
command, with the functions that would start processes replaced by ones that record the environment.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any, NoReturn
from unittest import mock

_STORE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")


def describe_launch(workers: int, flags: list[str]) -> dict[str, Any]:
    from accelerate.commands import launch
    from accelerate.commands.config import default_config_file

    parser = launch.launch_command_parser()
    parser.error = _raise_value_error
    args = parser.parse_args([*flags, os.devnull])
    if args.config_file is None and not args.cpu and os.path.isfile(default_config_file):
        args.config_file = default_config_file
    config = _read_config(args.config_file) if args.config_file else {}
    _reject_unsupported(args, config)
    if args.config_file:
        _check_distributed_type(config)
    has_several_on_cpu = args.num_processes or config.get("distributed_type") == "MULTI_CPU"
    port = args.main_process_port or config.get("main_process_port")
    _prepare_arguments(args, config, workers)

    inherited = dict(os.environ)
    variables, uses_torchrun = _record_launch(args)
    # Accelerate starts one process on the CPU, and leaves it to mpirun or srun to start the others.
    is_distributed = uses_torchrun or ((args.cpu or args.use_cpu) and has_several_on_cpu)
    return {
        "config_file": args.config_file,
        "variables": _changed_variables(inherited, variables),
        "processes": args.num_processes if is_distributed else 1,
        "machines": args.num_machines if is_distributed else 1,
        "machine_rank": args.machine_rank or 0,
        "address": args.main_process_ip or None,
        "port": port or None,
        "backend": config.get("rdzv_backend") or "static",
    }


def _record_launch(args: Any) -> tuple[dict[str, str], bool]:
    """Returns the workers' environment, and whether torchrun would have started them."""
    from accelerate.commands import launch
    from accelerate.utils import prepare_simple_launcher_cmd_env

    launches = []

    def record_torchrun(args: Any) -> None:
        launches.append((dict(os.environ), True))

    def record_one_process(args: Any) -> None:
        launches.append((prepare_simple_launcher_cmd_env(args)[1], False))

    with mock.patch("torch.distributed.run.run", record_torchrun):  # noqa: SIM117 (Python 3.9)
        with mock.patch.object(launch, "simple_launcher", record_one_process):
            launch.launch_command(args)
    if not launches:
        raise ValueError("this release of Accelerate launches in an unknown way. Use release 1.16")
    return launches[0]


def _raise_value_error(message: str) -> NoReturn:
    raise ValueError(message)


def _read_config(path: str) -> dict[str, Any]:
    import yaml

    with open(path, encoding="utf-8") as file:
        config = json.load(file) if path.endswith(".json") else yaml.safe_load(file)
    if not isinstance(config, dict):
        raise ValueError("the file has no keys. Write it with `accelerate config`")
    return config


def _check_distributed_type(config: dict[str, Any]) -> None:
    """Accelerate would take an empty value for one process, and names no choices for a bad one."""
    from accelerate import DistributedType

    given, choices = config.get("distributed_type"), [kind.value for kind in DistributedType]
    if given is not False and given not in choices:  # YAML reads a bare NO as a boolean
        raise ValueError(f"distributed_type takes one of {', '.join(choices)}; not {given!r}")


def _reject_unsupported(args: Any, config: dict[str, Any]) -> None:
    if config.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise ValueError(
            "elasticd cannot submit a job to SageMaker. Use a file for LOCAL_MACHINE, or keep "
            "`accelerate launch`"
        )
    if args.tpu or args.tpu_use_cluster or config.get("distributed_type") in ("XLA", "TPU"):
        raise ValueError("elasticd does not run on TPUs. Keep `accelerate launch` for them")
    if args.mpirun_hostfile or (config.get("mpirun_config") or {}).get("mpirun_hostfile"):
        raise ValueError(
            "elasticd does not start ranks with MPI. Remove mpirun_hostfile, and start elasticd "
            "on each machine"
        )


def _prepare_arguments(args: Any, config: dict[str, Any], workers: int) -> None:
    """Overrides what would make Accelerate reach for a port or another host, or refuse the file."""
    args.main_process_port = 0
    args.main_process_ip = args.main_process_ip or config.get("main_process_ip") or ""
    args.deepspeed_multinode_launcher = "standard"
    # Accelerate applies the file's sections only if this attribute exists, and skips its members.
    args.nondefault = {*getattr(args, "nondefault", ()), "deepspeed_multinode_launcher"}
    if workers:
        args.num_processes = workers * int(args.num_machines or config.get("num_machines") or 1)
    for name in ("num_processes", "num_machines", "machine_rank"):
        if getattr(args, name) is None and isinstance(config.get(name), str):
            setattr(args, name, int(config[name]))
    # Without quotes, YAML reads `no` as a boolean and a single id as a number.
    if args.mixed_precision is None and config.get("mixed_precision") is False:
        args.mixed_precision = "no"
    if args.gpu_ids is None and isinstance(config.get("gpu_ids"), int):
        args.gpu_ids = str(config["gpu_ids"])


def _changed_variables(inherited: dict[str, str], variables: dict[str, str]) -> dict[str, str]:
    """Leaves out the upper-case copy that Accelerate makes of each variable, such as http_proxy."""
    known = {*inherited.items(), *((name.upper(), value) for name, value in inherited.items())}
    return {
        name: value
        for name, value in variables.items()
        if (name, value) not in known and name not in _STORE_VARIABLES
    }


def answer_query(argv: list[str]) -> str:
    try:
        answer = describe_launch(int(argv[0]), argv[1:])
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "accelerate"
        problem = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        answer = {"problem": problem, "lacks_accelerate": is_missing}
    return json.dumps(answer)


if __name__ == "__main__":
    print("\n" + answer_query(sys.argv[1:]), flush=True)
    os._exit(0)  # a library's exit handler could print after the answer
