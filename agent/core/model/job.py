"""The job's section of the cluster state: its generation, its progress and its result."""

from enum import Enum

from msgspec import Struct, field

from elasticd.agent.core.model.directory_history import DirectoryHistory
from elasticd.agent.core.model.restart_budget import RestartBudget
from elasticd.agent.core.model.settings import JobSettings

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 75


class JobState(str, Enum):
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    RECOVERING = "recovering"
    PAUSED = "paused"
    STOPPED = "stopped"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class StopReason(str, Enum):
    """Why a generation was stopped. This decides how long its workers get to exit."""

    PLANNED = "planned"
    FAULT = "fault"
    HANG = "hang"


class JobResult(Struct, frozen=True):
    state: JobState
    exit_status: int
    reason: str
    last_step: int | None = None  # the last step that a rank completed, if the script reports steps
    lost_steps: int = 0  # completed steps that the end of the job is known to have discarded


class OperatorCommand(Struct, frozen=True):
    """A stop, pause or restart. Without `force`, it must not lose a completed step."""

    name: str = field(name="verb")
    reason: str
    force: bool = False


class JobHistory(Struct, frozen=True):
    """What has been observed about the job, over all its generations."""

    has_progressed: bool = False
    has_steps: bool = False
    can_resume: bool = False  # the job has a Checkpointer, Progress, @restartable or resume rule
    has_saved: bool = False  # the script has reported a checkpoint in its own format
    has_callback: bool = False  # a framework's trainer has run under our callback
    # The longest stall that the job recovered from by itself.
    longest_stall_s: float = field(name="longest_pause_s", default=0.0)
    # The source location of the last hang, and the number of hangs in a row there.
    last_hang_location: str | None = field(name="place", default=None)
    consecutive_hangs: int = field(name="verdicts", default=0)
    # Ranks whose fault has followed them to another node.
    faulty_ranks: tuple[int, ...] = field(name="cursed", default=())
    directories: tuple[DirectoryHistory, ...] = ()


class ExternalCheckpoint(Struct, frozen=True):
    """A checkpoint that a framework such as Megatron has saved in this run."""

    path: str
    step: int | None
    at: float
    world_size: int | None = None  # set if only this world size can load it


class TrainerLaunch(Struct, frozen=True):
    """How the workers of an external trainer are started, apart from the checkpoint."""

    snapshot_series: str = ""  # the directory of this run's snapshots; empty if it takes none
    may_omit_flags: bool = False  # the callback is known to resume without the profile's flags
    omits_flags: bool = False  # the script has rejected those flags
    # The callback resumes the right training call, and an earlier one may safely start from step 0.
    trusts_callback: bool = False
    has_only_snapshots: bool = False  # the trainer's directory would be empty without them
    needs_empty_directory: bool = False  # the script has refused it for that reason


class Job(Struct, frozen=True):
    run_id: str = field(name="run")  # tells this run from earlier ones with the same --rdzv-id
    generation: int = 0  # the newest generation; the first is 1
    restarts: int = -1  # the number of generations in this run, minus 1
    live: bool = False  # the generation's workers should be running
    stop_reason: StopReason = field(name="halt", default=StopReason.FAULT)  # if not live
    # A generation, and the ranks that caused its fault. This field and the next name their
    # generation, because a node may first see them after a later generation has formed.
    culprits: tuple[int, tuple[int, ...]] = (0, ())
    # A generation none of whose workers may restart in process.
    new_processes_after: int = field(name="afresh_after", default=0)
    # Set while the workers are being stopped at a step barrier.
    graceful_stop_reason: str | None = field(name="winding_down", default=None)
    paused: bool = False
    command: OperatorCommand | None = None  # kept until the next generation starts
    node_count: int = field(name="size", default=0)
    store_address: str = field(name="master", default="")  # HOST:PORT of the workers' TCPStore
    state: JobState = JobState.STARTING
    reason: str = "starting"
    budget: RestartBudget = field(default_factory=RestartBudget)
    history: JobHistory = field(name="lessons", default=JobHistory())
    # Describes a stall that may turn out to be a hang.
    suspected_hang: str | None = field(name="suspect", default=None)
    straggler: str | None = None  # describes a slow rank that was found recently
    # Incremented to make every node save its workers' stacks.
    stack_dump_number: int = field(name="examination", default=0)
    resumed_from: int | None = None
    restored_from: str | None = None  # the slowest checkpoint tier that any rank read
    durable_step: int | None = None
    external_checkpoint: ExternalCheckpoint | None = field(name="resume", default=None)
    trainer_launch: TrainerLaunch = TrainerLaunch()
    # Beside an external trainer's checkpoints: the step of the newest snapshot on disk.
    saved_snapshot_step: int | None = None
    # Under a profile: why the trainer has no snapshots, "" if it has them, or None if unknown.
    no_snapshots_reason: str | None = None
    saved_at: float | None = None
    save_problem: str | None = None
    last_rescue: str | None = None  # the staging directory of the last rescue that was logged
    # Holds the result while the last snapshot is being saved.
    pending_result: JobResult | None = field(name="ending", default=None)
    result: JobResult | None = field(name="verdict", default=None)
    applied_command_ids: tuple[str, ...] = ()  # the ids of the last few operator commands

    @property
    def has_started(self) -> bool:
        return self.restarts >= 0

    @property
    def is_stop_requested(self) -> bool:
        return self.command is not None and self.command.name == "stop"

    def may_restart(self, settings: JobSettings) -> bool:
        """Returns whether the script can resume, or the user has asked for restarts anyway.

        A script that cannot resume would start from step 0 and overwrite its own checkpoints.
        """
        can_resume = self.history.can_resume or self.history.has_steps
        is_requested = self.command is not None and self.command.name in ("restart", "pause")
        return can_resume or is_requested or settings.max_restarts is not None
