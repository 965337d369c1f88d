"""The requests and results of scans for the checkpoints of an external trainer."""

from typing import Literal

from msgspec import Struct

from elasticd.agent.core.model.job import ExternalCheckpoint, JobResult, JobState, TrainerLaunch

# A scan polls a running job, precedes a launch, serves a dry run, or checks the step at which the
# workers have finished. The last three purposes tell the scanner how the run has ended.
ScanPurpose = Literal["watch", "launch", "preview", "finish", "succeeded", "failed", "stopped"]


class TrainerReport(Struct, frozen=True):
    """What a node knows about the profile's callback in one generation."""

    is_attached: bool = False
    no_snapshots_reason: str = ""  # of the latest training call, or why nothing was attached
    # Where the first training call saves, as in `TrainerAttached`.
    directory: str = ""
    versions_root: str = ""


class ScanContext(Struct, frozen=True):
    """What the leader knows about the trainer, and the directory does not show."""

    trainer: TrainerReport = TrainerReport()
    start_step: int | None = None  # the step at which the generation began, once that is known
    is_live: bool = False  # the workers should be running
    omits_flags: bool = False  # these two are as in `TrainerLaunch`
    needs_empty_directory: bool = False
    has_checkpoint: bool = False  # an earlier scan has found one, perhaps on another node
    has_snapshot_in_memory: bool = False


class ScanResult(Struct, frozen=True):
    newest: ExternalCheckpoint | None = None
    notices: tuple[str, ...] = ()
    refusal_reason: str | None = None  # why the job must not start
    error: str | None = None  # why the directory could not be scanned
    snapshot_step: int | None = None  # of the run's newest snapshot on disk
    launch: TrainerLaunch = TrainerLaunch()  # only from a scan for a launch


def final_scan_purpose(result: JobResult) -> ScanPurpose:
    if result.state is JobState.SUCCEEDED:
        return "succeeded"
    return "failed" if result.state is JobState.FAILED else "stopped"
