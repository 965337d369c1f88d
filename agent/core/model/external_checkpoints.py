from typing import Literal

from msgspec import Struct

from elasticd.agent.core.model.job import ExternalCheckpoint, JobResult, JobState

# The last three are for the end of a run.
ScanPurpose = Literal["watch", "launch", "preview", "finish", "succeeded", "failed", "stopped"]


class ScanResult(Struct, frozen=True):
    newest: ExternalCheckpoint | None = None
    notices: tuple[str, ...] = ()
    refusal_reason: str | None = None  # why the job must not start
    error: str | None = None  # why nothing is known


def final_scan_purpose(verdict: JobResult) -> ScanPurpose:
    if verdict.state is JobState.SUCCEEDED:
        return "succeeded"
    return "failed" if verdict.state is JobState.FAILED else "stopped"
