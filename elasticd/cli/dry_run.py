"""`elasticd run --dry-run`: what would be run. It starts and writes nothing."""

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


def describe_launch(config: DaemonConfig) -> Iterator[str]:
    spec, cluster, rules = config.job, config.job.rendezvous, config.job.resume
    nodes = ":".join(map(str, dict.fromkeys(cluster.settings.nnodes)))
    yield f"job      {spec.name}: {nodes} x {format_count(spec.local_world_size, 'worker')}"
    if not cluster.is_standalone:
        endpoints = ",".join(net.join_address(*endpoint) for endpoint in cluster.endpoints)
        yield f"meets    at {endpoints} ({cluster.settings.rdzv_backend}), as {cluster.job_id}"
    yield f"first    {_format_command_line(spec, None)}"
    if rules is None:
        yield "restart  the same"
        return
    surveyor = CheckpointScanner(rules, spec.entrypoint.args, config.state_dir)
    try:
        survey = surveyor.scan("preview")
    except OSError as error:
        survey = ScanResult(refusal_reason=str(error))
    yield f"restart  {_format_command_line(spec, survey.newest or ExternalCheckpoint('${checkpoint}', None, 0))}"
    if survey.newest:
        yield f"now      the restart command, since this run has saved {survey.newest.path}"
    elif survey.refusal_reason:
        yield f"now      neither: {survey.refusal_reason}"
    else:
        yield f"now      the first command, since this run has saved nothing in {rules.directory}"
    if cluster.last_step:
        yield f"success  exit status 0, at step {cluster.last_step} or later"


def _format_command_line(spec: JobSpec, resume: ExternalCheckpoint | None) -> str:
    command = spec.entrypoint
    python = [] if command.kind is EntrypointType.PROGRAM else [command.python, "-u"]
    module = {EntrypointType.MODULE: ["-m"], EntrypointType.FUNCTION: ["--function"]}.get(
        command.kind, []
    )
    return shlex.join([*python, *module, command.target, *arguments.generation_args(spec, resume)])
