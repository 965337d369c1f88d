"""Checks the flags of `elasticd run` and turns them into a config."""

import argparse
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from elasticd import interpreter
from elasticd.agent.spec import ClusterSpec, Command, Entry, JobSpec, LogSpec, Stream
from elasticd.config import Config, parse_address, parse_size
from elasticd.errors import UsageError
from elasticd.health_config import health_from
from elasticd.rendezvous_config import cluster_from, seconds, static_endpoint
from elasticd.resume_config import last_step_from, resumption_from
from elasticd.run_flags import DEFAULT_METRICS_ADDR

_MAX_WORKERS = 1024


def config_from(
    args: argparse.Namespace, env: Mapping[str, str], directory: Path | None = None
) -> Config:
    _refuse_unsupported(args)
    if args.max_restarts is not None and args.max_restarts < 0:
        raise UsageError(f"--max-restarts must be 0 or more, not {args.max_restarts}")
    if args.requeue and "SLURM_JOB_ID" not in env and not args.dry_run:
        raise UsageError("--requeue is for a job under Slurm: drop it")
    command = _command(args, env)
    workers = _workers(args, command.python, env)
    cluster = cluster_from(args, env, workers, _shutdown_timeout_s(args, env))
    cluster = replace(cluster, health=health_from(args), last_step=last_step_from(args))
    resumption = resumption_from(args, directory)
    master_addr, master_port = _master(args, cluster)
    memory = args.snapshot_memory
    job = JobSpec(
        name=_job_name(args, command),
        cluster=replace(cluster, surveys=resumption is not None),
        resumption=resumption,
        command=command,
        env=dict(env),
        logs=_logs(args, workers, env),
        role=args.role,
        master_addr=master_addr,
        master_port=master_port,
        stop_signals=_signals(args.signals_to_handle),
        virtual_local_rank=args.virtual_local_rank,
        cold=args.cold,
        fresh=args.fresh,
        kernel_log=Path(args.kernel_log),
        snapshot_memory=None if memory is None else _size_or_0("--snapshot-memory", memory),
        replica_rate=_size_or_0("--replica-rate", args.replica_rate),
        self_test=args.self_test,
        on_incident=args.on_incident,
    )
    if args.training_script is not None:
        interpreter.check_target(command, env, directory)
    metrics = args.metrics_addr or DEFAULT_METRICS_ADDR
    return Config(
        job=job,
        state_dir=None if args.state_dir is None else Path(args.state_dir).absolute(),
        metrics_addr=None if metrics.lower() == "off" else parse_address("--metrics-addr", metrics),
        metrics_required=args.metrics_addr is not None,
        print_events=args.event_log_handler == "console",
        directory=directory,
        requeue=args.requeue,
    )


def _size_or_0(flag: str, text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(flag, text)


def _refuse_unsupported(args: argparse.Namespace) -> None:
    if args.numa_binding:
        raise UsageError(
            "--numa-binding is not supported: leave it out, or start each worker under numactl "
            "with --no-python"
        )
    if args.logs_specs not in (None, "default"):
        raise UsageError("--logs-specs plug-ins are not supported: use --log-dir and --tee")
    if args.event_log_handler not in ("null", "console"):
        raise UsageError("--event-log-handler takes null or console: see also elasticctl events")


def _command(args: argparse.Namespace, env: Mapping[str, str]) -> Command:
    if args.module and args.no_python and not args.run_path:
        raise UsageError("-m and --no-python exclude each other: drop one")
    entry = Entry.SCRIPT
    if not args.run_path:
        entry = Entry.PROGRAM if args.no_python else Entry.MODULE if args.module else Entry.SCRIPT
    if args.function:
        entry = Entry.FUNCTION
        target = args.training_script
        if target is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", target):
            raise UsageError(f"--function takes MODULE:NAME, not {target!r}")
    python = interpreter.find(args.python or env.get("PYTHON_EXEC"), env)
    return Command(entry, args.training_script or "", tuple(args.training_script_args), python)


def _job_name(args: argparse.Namespace, command: Command) -> str:
    if args.training_script is None:
        return ""
    if args.rdzv_id not in ("none", ""):
        return str(args.rdzv_id)
    if command.entry in (Entry.MODULE, Entry.FUNCTION):
        return command.target.partition(":")[0].rpartition(".")[2]
    return Path(command.target).stem or "job"


def _workers(args: argparse.Namespace, python: str, env: Mapping[str, str]) -> int:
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


def _master(args: argparse.Namespace, cluster: ClusterSpec) -> tuple[str, int]:
    """Where a job of one node has its workers' store, as under torchrun."""
    is_placed = args.rdzv_backend == "static" and (
        args.rdzv_endpoint or args.master_port is not None
    )
    if cluster.is_alone and is_placed and not args.standalone:
        return parse_address("--master-addr or --rdzv-endpoint", static_endpoint(args))
    return args.local_addr or "localhost", 0


def _logs(args: argparse.Namespace, workers: int, env: Mapping[str, str]) -> LogSpec:
    ranks = None
    if args.local_ranks_filter:
        if not re.fullmatch(r" *\d+ *(, *\d+ *)*", args.local_ranks_filter):
            raise UsageError("--local-ranks-filter takes local ranks, such as 0,1,2")
        ranks = frozenset(map(int, args.local_ranks_filter.split(",")))
    filters = {
        Stream.STDOUT: tuple(args.duplicate_stdout_filters),
        Stream.STDERR: tuple(args.duplicate_stderr_filters),
    }
    return LogSpec(
        max_bytes=parse_size("--max-log-size", args.max_log_size),
        log_dir=Path(os.path.abspath(args.log_dir)) if args.log_dir else None,
        redirects=_streams("--redirects", args.redirects, workers),
        tee=_streams("--tee", args.tee, workers),
        console_ranks=ranks,
        prefix_template=env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
        filters={stream: needles for stream, needles in filters.items() if needles},
    )


def _streams(flag: str, text: str, workers: int) -> dict[int, Stream]:
    if re.fullmatch(r"[0-3]", text):
        return dict.fromkeys(range(workers), Stream(int(text)))
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise UsageError(f"{flag} takes 0 to 3, or that by local rank as in 0:1,1:3; not {text!r}")
    pairs = (item.split(":") for item in text.split(","))
    return {int(rank): Stream(int(streams)) for rank, streams in pairs}


def _shutdown_timeout_s(args: argparse.Namespace, env: Mapping[str, str]) -> float:
    given = args.shutdown_timeout
    given = env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30") if given is None else given
    return seconds("--shutdown-timeout or TORCH_ELASTIC_SHUTDOWN_TIMEOUT", given, at_least=0)


def _signals(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise UsageError(f"--signals-to-handle: {name} is no signal that can be handled")
    return names
