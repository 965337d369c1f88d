"""Checks the flags of `elasticd run` and turns them into a config."""

import argparse
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path

from elasticd.agent.core.model import replace
from elasticd.agent.spec import (
    Entrypoint,
    EntrypointType,
    JobSpec,
    LogSpec,
    RendezvousSpec,
    StdStream,
)
from elasticd.config import interpreter
from elasticd.config.flags import DEFAULT_METRICS_ADDR
from elasticd.config.health import build_health_policy
from elasticd.config.model import DaemonConfig
from elasticd.config.parsers import parse_address, parse_seconds, parse_size
from elasticd.config.rendezvous import build_rendezvous_spec, static_endpoint
from elasticd.config.resume import build_resume_spec, resolve_last_step
from elasticd.errors import UsageError

_MAX_WORKERS = 1024


def build_config(
    args: argparse.Namespace, env: Mapping[str, str], directory: Path | None = None
) -> DaemonConfig:
    _reject_unsupported_flags(args)
    if args.max_restarts is not None and args.max_restarts < 0:
        raise UsageError(f"--max-restarts must be 0 or more, not {args.max_restarts}")
    if args.requeue and "SLURM_JOB_ID" not in env and not args.dry_run:
        raise UsageError("--requeue is for a job under Slurm: drop it")
    command = _build_entrypoint(args, env)
    workers = _local_world_size(args, command.python, env)
    cluster = build_rendezvous_spec(args, env, workers, _shutdown_timeout_s(args, env))
    cluster = replace(cluster, health=build_health_policy(args), last_step=resolve_last_step(args))
    resumption = build_resume_spec(args, directory)
    master_addr, master_port = _master_endpoint(args, cluster)
    memory = args.snapshot_memory
    job = JobSpec(
        name=_job_name(args, command),
        rendezvous=replace(cluster, scans_checkpoints=resumption is not None),
        resume=resumption,
        entrypoint=command,
        env=dict(env),
        logs=_build_log_spec(args, workers, env),
        role=args.role,
        master_addr=master_addr,
        master_port=master_port,
        stop_signals=_parse_signals(args.signals_to_handle),
        virtual_local_rank=args.virtual_local_rank,
        cold=args.cold,
        fresh=args.fresh,
        kernel_log=Path(args.kernel_log),
        snapshot_memory=None
        if memory is None
        else _parse_size_or_zero("--snapshot-memory", memory),
        replica_rate=_parse_size_or_zero("--replica-rate", args.replica_rate),
        self_test=args.self_test,
        on_incident=args.on_incident,
    )
    if args.training_script is not None:
        interpreter.check_entrypoint(command, env, directory)
    metrics = args.metrics_addr or DEFAULT_METRICS_ADDR
    return DaemonConfig(
        job=job,
        state_dir=None if args.state_dir is None else Path(args.state_dir).absolute(),
        metrics_addr=None if metrics.lower() == "off" else parse_address("--metrics-addr", metrics),
        metrics_required=args.metrics_addr is not None,
        print_events=args.event_log_handler == "console",
        working_dir=directory,
        requeue=args.requeue,
    )


def _parse_size_or_zero(flag: str, text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(flag, text)


def _reject_unsupported_flags(args: argparse.Namespace) -> None:
    if args.numa_binding:
        raise UsageError(
            "--numa-binding is not supported: leave it out, or start each worker under numactl "
            "with --no-python"
        )
    if args.logs_specs not in (None, "default"):
        raise UsageError("--logs-specs plug-ins are not supported: use --log-dir and --tee")
    if args.event_log_handler not in ("null", "console"):
        raise UsageError("--event-log-handler takes null or console: see also elasticctl events")


def _build_entrypoint(args: argparse.Namespace, env: Mapping[str, str]) -> Entrypoint:
    if args.module and args.no_python and not args.run_path:
        raise UsageError("-m and --no-python exclude each other: drop one")
    entry = EntrypointType.SCRIPT
    if not args.run_path:
        entry = (
            EntrypointType.PROGRAM
            if args.no_python
            else EntrypointType.MODULE
            if args.module
            else EntrypointType.SCRIPT
        )
    if args.function:
        entry = EntrypointType.FUNCTION
        target = args.training_script
        if target is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", target):
            raise UsageError(f"--function takes MODULE:NAME, not {target!r}")
    python = interpreter.find_python(args.python or env.get("PYTHON_EXEC"), env)
    return Entrypoint(entry, args.training_script or "", tuple(args.training_script_args), python)


def _job_name(args: argparse.Namespace, command: Entrypoint) -> str:
    if args.training_script is None:
        return ""
    if args.rdzv_id not in ("none", ""):
        return str(args.rdzv_id)
    if command.kind in (EntrypointType.MODULE, EntrypointType.FUNCTION):
        return command.target.partition(":")[0].rpartition(".")[2]
    return Path(command.target).stem or "job"


def _local_world_size(args: argparse.Namespace, python: str, env: Mapping[str, str]) -> int:
    text = args.nproc_per_node.strip().lower()
    if text in interpreter.DEVICE_KINDS:
        workers = interpreter.count_devices(text, python, env)
    elif text.isdecimal() and 1 <= int(text) <= _MAX_WORKERS:
        workers = int(text)
    else:
        kinds = ", ".join(interpreter.DEVICE_KINDS)
        raise UsageError(f"--nproc-per-node takes 1 to {_MAX_WORKERS}, {kinds}; not {text!r}")
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if args.virtual_local_rank and visible is not None and len(visible.split(",")) < workers:
        raise UsageError(
            f"--virtual-local-rank needs a GPU for each of {workers} workers, "
            f"but CUDA_VISIBLE_DEVICES is {visible!r}"
        )
    return workers


def _master_endpoint(args: argparse.Namespace, cluster: RendezvousSpec) -> tuple[str, int]:
    """Where a job of one node has its workers' store, as under torchrun."""
    is_placed = args.rdzv_backend == "static" and (
        args.rdzv_endpoint or args.master_port is not None
    )
    if cluster.is_standalone and is_placed and not args.standalone:
        return parse_address("--master-addr or --rdzv-endpoint", static_endpoint(args))
    return args.local_addr or "localhost", 0


def _build_log_spec(args: argparse.Namespace, workers: int, env: Mapping[str, str]) -> LogSpec:
    ranks = None
    if args.local_ranks_filter:
        if not re.fullmatch(r" *\d+ *(, *\d+ *)*", args.local_ranks_filter):
            raise UsageError("--local-ranks-filter takes local ranks, such as 0,1,2")
        ranks = frozenset(map(int, args.local_ranks_filter.split(",")))
    filters = {
        StdStream.STDOUT: tuple(args.duplicate_stdout_filters),
        StdStream.STDERR: tuple(args.duplicate_stderr_filters),
    }
    return LogSpec(
        max_bytes=parse_size("--max-log-size", args.max_log_size),
        log_dir=Path(os.path.abspath(args.log_dir)) if args.log_dir else None,
        redirects=_parse_streams("--redirects", args.redirects, workers),
        tee=_parse_streams("--tee", args.tee, workers),
        console_ranks=ranks,
        prefix_template=env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
        filters={stream: needles for stream, needles in filters.items() if needles},
    )


def _parse_streams(flag: str, text: str, workers: int) -> dict[int, StdStream]:
    if re.fullmatch(r"[0-3]", text):
        return dict.fromkeys(range(workers), StdStream(int(text)))
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise UsageError(f"{flag} takes 0 to 3, or that by local rank as in 0:1,1:3; not {text!r}")
    pairs = (item.split(":") for item in text.split(","))
    return {int(rank): StdStream(int(streams)) for rank, streams in pairs}


def _shutdown_timeout_s(args: argparse.Namespace, env: Mapping[str, str]) -> float:
    given = args.shutdown_timeout
    given = env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30") if given is None else given
    return parse_seconds("--shutdown-timeout or TORCH_ELASTIC_SHUTDOWN_TIMEOUT", given, at_least=0)


def _parse_signals(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise UsageError(f"--signals-to-handle: {name} is no signal that can be handled")
    return names
