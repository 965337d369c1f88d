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
    """Why a generation was halted, which decides how long its workers get to exit."""

    PLANNED = "planned"
    FAULT = "fault"
    HANG = "hang"


class JobResult(Struct, frozen=True):
    state: JobState
    exit_status: int
    reason: str
    last_step: int | None = None  # that a rank completed, if the script reports steps
    lost_steps: int = 0  # completed steps that the end of the job is known to have discarded


class OperatorCommand(Struct, frozen=True):
    """A stop, pause or restart. Without `force`, it must not lose a completed step."""

    name: str = field(name="verb")
    reason: str
    force: bool = False


class JobHistory(Struct, frozen=True):
    """What the job has shown of itself, in all its generations."""

    has_progressed: bool = False
    has_steps: bool = False
    can_resume: bool = False  # it has a Checkpointer, a Progress, @restartable or a resume rule
    has_saved: bool = False  # a checkpoint of the trainer's own, as it says
    longest_stall_s: float = field(name="longest_pause_s", default=0.0)  # that it came back from
    last_hang_location: str | None = field(name="place", default=None)  # of the last hang
    consecutive_hangs: int = field(name="verdicts", default=0)  # in a row at that place
    faulty_ranks: tuple[int, ...] = field(
        name="cursed", default=()
    )  # ranks whose fault has followed them to another node
    directories: tuple[DirectoryHistory, ...] = ()


class ExternalCheckpoint(Struct, frozen=True):
    """A checkpoint that another trainer has made in this run."""

    path: str
    step: int | None
    at: float
    world_size: int | None = None  # the only one that it fits


class Job(Struct, frozen=True):
    run_id: str = field(name="run")  # tells this run from earlier ones under the same id
    generation: int = 0  # the newest that was formed; the first is 1
    restarts: int = -1  # generations of this run, less the first
    live: bool = False  # the generation's workers should be running
    stop_reason: StopReason = field(name="halt", default=StopReason.FAULT)  # why not
    # These name their generation, since a node may first hear of them once the next has formed.
    culprits: tuple[int, tuple[int, ...]] = (0, ())  # with the ranks that had the fault
    new_processes_after: int = field(
        name="afresh_after", default=0
    )  # none of its workers may keep its process
    graceful_stop_reason: str | None = field(
        name="winding_down", default=None
    )  # why they are to stop, at a step that they agree on
    paused: bool = False
    command: OperatorCommand | None = None  # until the next generation starts
    node_count: int = field(name="size", default=0)  # in nodes
    store_address: str = field(name="master", default="")  # HOST:PORT of the workers' store
    state: JobState = JobState.STARTING
    reason: str = "starting"
    budget: RestartBudget = field(default_factory=RestartBudget)
    history: JobHistory = field(name="lessons", default=JobHistory())
    suspected_hang: str | None = field(
        name="suspect", default=None
    )  # what may turn out to be a hang
    stack_dump_number: int = field(
        name="examination", default=0
    )  # rises when every node is to save its workers' stacks
    resumed_from: int | None = None
    restored_from: str | None = None  # the farthest tier that a rank read
    durable_step: int | None = None
    external_checkpoint: ExternalCheckpoint | None = field(name="resume", default=None)
    saved_at: float | None = None
    save_problem: str | None = None
    last_rescue: str | None = None  # the staging folder of the last one whose outcome is recorded
    pending_result: JobResult | None = field(
        name="ending", default=None
    )  # the verdict, while the last snapshot is being saved
    result: JobResult | None = field(name="verdict", default=None)
    applied_command_ids: tuple[str, ...] = ()  # of the last few operator commands

    @property
    def has_started(self) -> bool:
        return self.restarts >= 0

    @property
    def is_stop_requested(self) -> bool:
        return self.command is not None and self.command.name == "stop"

    def may_restart(self, settings: JobSettings) -> bool:
        """A script that cannot resume would start from step 0, and overwrite its checkpoints."""
        can_resume = self.history.can_resume or self.history.has_steps
        is_ordered = self.command is not None and self.command.name in ("restart", "pause")
        return can_resume or is_ordered or settings.max_restarts is not None
