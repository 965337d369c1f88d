"""`elasticd run --dry-run`: describes what would be run, without starting or writing anything."""

import os
import shlex
from collections.abc import Iterator

from elasticd.agent import net
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.spec import EntrypointType, JobSpec, ResumeSpec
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
    checkpoint = scan.newest or _PLACEHOLDER_CHECKPOINT
    yield f"restart  {_format_command_line(spec, checkpoint, scan.launch.omits_flags)}"
    if spec.resume.has_optional_flags and not scan.launch.omits_flags:
        yield "         If the script rejects the added flag, the callback resumes without it."
    yield f"now      {_describe_next_start(spec.resume, scan)}"
    if spec.resume.has_callback:
        yield f"memory   {_describe_snapshots(spec.resume)}"
    if rendezvous.last_step:
        yield f"success  exit status 0, at step {rendezvous.last_step} or later"


def _describe_next_start(resume: ResumeSpec, scan: ScanResult) -> str:
    newest, snapshot_step = scan.newest, scan.snapshot_step
    if scan.refusal_reason:
        return f"neither: {scan.refusal_reason}"
    if newest:
        text = f"the restart command, since this run has saved {newest.path}"
    else:
        text = f"the first command, since this run has saved no checkpoint in {resume.directory}"
        if resume.default_for_script:
            text += (
                " (the framework's default; the callback reports if the trainer saves elsewhere)"
            )
    if snapshot_step and snapshot_step >= ((newest and newest.step) or 0):
        text += f". The callback then restores the snapshot of step {snapshot_step}"
    return text


def _describe_snapshots(resume: ResumeSpec) -> str:
    every = resume.snapshot_every
    if every == 0:
        return "no snapshots"
    interval = (
        "at an automatic interval" if every is None else f"every {format_count(every, 'step')}"
    )
    return f"a snapshot {interval}, written to {resume.snapshot_dir} if it would be lost"


def _format_command_line(
    spec: JobSpec, resume: ExternalCheckpoint | None, omits_flags: bool = False
) -> str:
    entrypoint = spec.entrypoint
    python = [entrypoint.python, "-u"] if entrypoint.is_python else []
    flags = _ENTRYPOINT_FLAGS.get(entrypoint.kind, [])
    args = arguments.generation_args(spec, resume, omits_flags)
    return shlex.join([*python, *flags, entrypoint.target, *args])
