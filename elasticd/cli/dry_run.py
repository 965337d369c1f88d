"""`elasticd run --dry-run`: describes what would be run, without starting or writing anything."""

import os
import shlex
from collections.abc import Iterator

from elasticd.agent import net
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.spec import EntrypointType, JobSpec
from elasticd.agent.workers import arguments
from elasticd.config.model import DaemonConfig
from elasticd.text import format_count

_PLACEHOLDER_CHECKPOINT = ExternalCheckpoint("${checkpoint}", None, 0)
_ENTRYPOINT_FLAGS = {EntrypointType.MODULE: ["-m"], EntrypointType.FUNCTION: ["--function"]}


def describe_launch(config: DaemonConfig) -> Iterator[str]:
    """Yields the lines of the description."""
    spec = config.job
    rendezvous, settings = spec.rendezvous, spec.rendezvous.settings
    min_nodes, max_nodes = settings.nnodes
    nodes = min_nodes if min_nodes == max_nodes else f"{min_nodes}:{max_nodes}"
    yield f"job      {spec.name}: {nodes} x {format_count(spec.local_world_size, 'worker')}"
    if not rendezvous.is_standalone:
        endpoints = ",".join(net.join_address(*endpoint) for endpoint in rendezvous.endpoints)
        yield f"backend  {settings.rdzv_backend} at {endpoints}, with the id {rendezvous.job_id}"
    for name, value in sorted(spec.env.items() - os.environ.items()):
        yield f"env      {name}={shlex.quote(value)}"
    for warning in config.warnings:
        yield f"warning  {warning}"
    yield f"first    {_format_command_line(spec, None)}"
    if spec.resume is None:
        yield "restart  the same"
        return
    scanner = CheckpointScanner(spec.resume, spec.entrypoint.args, config.state_dir)
    try:
        scan = scanner.scan("preview")
    except OSError as error:
        scan = ScanResult(refusal_reason=str(error))
    yield f"restart  {_format_command_line(spec, scan.newest or _PLACEHOLDER_CHECKPOINT)}"
    if scan.newest:
        yield f"now      the restart command, since this run has saved {scan.newest.path}"
    elif scan.refusal_reason:
        yield f"now      neither: {scan.refusal_reason}"
    else:
        directory = spec.resume.directory
        yield f"now      the first command, since this run has saved nothing in {directory}"
    if rendezvous.last_step:
        yield f"success  exit status 0, at step {rendezvous.last_step} or later"


def _format_command_line(spec: JobSpec, resume: ExternalCheckpoint | None) -> str:
    entrypoint = spec.entrypoint
    python = [entrypoint.python, "-u"] if entrypoint.is_python else []
    flags = _ENTRYPOINT_FLAGS.get(entrypoint.kind, [])
    args = arguments.generation_args(spec, resume)
    return shlex.join([*python, *flags, entrypoint.target, *args])
