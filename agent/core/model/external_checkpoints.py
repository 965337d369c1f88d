"""The requests and results of scans for the checkpoints of an external trainer."""

from typing import Literal

from msgspec import Struct

from elasticd.agent.core.model.job import ExternalCheckpoint, JobResult, JobState

# A scan polls a running job, precedes a launch, serves a dry run, or checks the step at which the
# workers have finished. The last three purposes tell the scanner how the run has ended.
ScanPurpose = Literal["watch", "launch", "preview", "finish", "succeeded", "failed", "stopped"]


class ScanResult(Struct, frozen=True):
    newest: ExternalCheckpoint | None = None
    notices: tuple[str, ...] = ()
    refusal_reason: str | None = None  # why the job must not start
    error: str | None = None  # why the directory could not be scanned


def final_scan_purpose(result: JobResult) -> ScanPurpose:
    if result.state is JobState.SUCCEEDED:
        return "succeeded"
    return "failed" if result.state is JobState.FAILED else "stopped"
