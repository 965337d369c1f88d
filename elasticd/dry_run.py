"""`elasticd run --dry-run`: what would be run. It starts and writes nothing."""

import shlex
from collections.abc import Iterator

from elasticd.agent.cluster import network
from elasticd.agent.core.record import Resume
from elasticd.agent.core.scout import Survey
from elasticd.agent.foreign.surveyor import Surveyor
from elasticd.agent.spec import Entry, JobSpec
from elasticd.agent.workers import arguments
from elasticd.config import Config
from elasticd.text import count


def lines(config: Config) -> Iterator[str]:
    spec, cluster, rules = config.job, config.job.cluster, config.job.resumption
    nodes = ":".join(map(str, dict.fromkeys(cluster.settings.nnodes)))
    yield f"job      {spec.name}: {nodes} x {count(spec.workers, 'worker')}"
    if not cluster.is_alone:
        endpoints = ",".join(network.join(*endpoint) for endpoint in cluster.endpoints)
        yield f"meets    at {endpoints} ({cluster.settings.rdzv_backend}), as {cluster.job_id}"
    yield f"first    {_command(spec, None)}"
    if rules is None:
        yield "restart  the same"
        return
    surveyor = Surveyor(rules, spec.command.args, config.state_dir)
    try:
        survey = surveyor.survey("preview")
    except OSError as error:
        survey = Survey(refusal=str(error))
    yield f"restart  {_command(spec, survey.newest or Resume('${checkpoint}', None, 0))}"
    if survey.newest:
        yield f"now      the restart command, since this run has saved {survey.newest.path}"
    elif survey.refusal:
        yield f"now      neither: {survey.refusal}"
    else:
        yield f"now      the first command, since this run has saved nothing in {rules.directory}"
    if cluster.last_step:
        yield f"success  exit status 0, at step {cluster.last_step} or later"


def _command(spec: JobSpec, resume: Resume | None) -> str:
    command = spec.command
    python = [] if command.entry is Entry.PROGRAM else [command.python, "-u"]
    module = {Entry.MODULE: ["-m"], Entry.FUNCTION: ["--function"]}.get(command.entry, [])
    return shlex.join([*python, *module, command.target, *arguments.of_generation(spec, resume)])
