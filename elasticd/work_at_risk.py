"""Decides whether stopping a job's workers would lose work that elasticd cannot save first."""

from elasticd.agent.core.record import Job, JobState
from elasticd.agent.core.stock import Series
from elasticd.text import moment


def work_at_risk(job: Job, series: Series | None, step: int | None) -> str | None:
    """Describes what would be lost, if anything. `step` is the last one that a rank has done."""
    if not job.live or job.state is not JobState.RUNNING:
        return None
    if series and series.generation == job.generation:
        return None  # a Checkpointer or a Progress saves on request
    if job.lessons.has_steps:
        if job.resumed_from is None or step is None or step <= job.resumed_from:
            return None  # this generation is still starting
        return f"the steps since its last checkpoint, up to step {step}"
    if job.resume:
        step_text = "" if job.resume.step is None else f"step {job.resume.step}, "
        return f"the work since {job.resume.path} ({step_text}saved {moment(job.resume.at)})"
    return "whatever the script has not saved itself"
