"""What to run on this node. The command line and a config file both come down to this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntFlag
from pathlib import Path

from elasticd.agent.core.model import policy
from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.core.model.launch_command import LaunchCommand
from elasticd.agent.core.model.settings import JobSettings


class Framework(str, Enum):
    MEGATRON = "megatron"
    HUGGING_FACE = "huggingface"
    LIGHTNING = "lightning"
    DEEPSPEED = "deepspeed"


@dataclass(frozen=True)
class CheckpointLayout:
    patterns: tuple[str, ...]
    framework: Framework | None = None
    marker: str | None = None  # a file that a complete folder has
    pointer: str | None = None  # a file beside them that names the newest: writing it commits


@dataclass(frozen=True)
class RankInfo:
    """One worker's part in one generation."""

    generation: int
    restarts: int
    rank: int
    local_rank: int
    world_size: int
    node_rank: int = 0
    node_count: int = 1


Endpoint = tuple[str, int]
DEFAULT_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")


class StdStream(IntFlag):
    """Numbered as in torchrun's --redirects and --tee."""

    NONE = 0
    STDOUT = 1
    STDERR = 2


class EntrypointType(Enum):
    SCRIPT = "script"
    MODULE = "module"
    FUNCTION = "function"  # module:name
    PROGRAM = "program"  # not started through Python


@dataclass(frozen=True)
class Entrypoint:
    kind: EntrypointType
    target: str
    args: tuple[str, ...]
    python: str

    @property
    def is_python(self) -> bool:
        return self.kind is not EntrypointType.PROGRAM


@dataclass(frozen=True)
class ResumeSpec:
    """Where another trainer saves, and how its arguments change once it has."""

    directory: Path
    layout: CheckpointLayout
    # Each is a flag, and a word for each of its values.
    drop_flags: tuple[tuple[str, ...], ...] = ()
    add_flags: tuple[tuple[str, ...], ...] = ()
    fresh: bool = False


@dataclass(frozen=True)
class LogSpec:
    max_bytes: int = 128 << 20  # for each stream of each rank in each generation
    log_dir: Path | None = None
    # By local rank.
    redirects: Mapping[int, StdStream] = field(default_factory=dict)
    tee: Mapping[int, StdStream] = field(default_factory=dict)
    console_ranks: frozenset[int] | None = None
    prefix_template: str | None = None
    filters: Mapping[StdStream, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class EtcdSpec:
    tls: bool = False
    ca_cert: str | None = None
    ssl_cert: str | None = None
    ssl_cert_key: str | None = None
    user: str | None = None
    password: str = field(default="", repr=False)
    key_prefix: str = "/elasticd"


@dataclass(frozen=True)
class RendezvousSpec:
    job_id: str
    node_name: str
    settings: JobSettings
    endpoints: tuple[Endpoint, ...] = ()
    node_rank: int | None = None
    local_addr: str | None = None
    peer_port: int = 0
    is_host: bool | None = None  # of the first endpoint; None: if its address is local
    discovery_file: Path | None = None
    secret_file: Path | None = None  # None: the user's own
    insecure: bool = False
    allows_different_commands: bool = False
    # These three are filled in just before the node joins.
    secret: bytes = field(default=b"", repr=False)
    launch_command: LaunchCommand | None = None
    script_path: Path | None = None
    etcd: EtcdSpec = field(default_factory=EtcdSpec)
    last_call_s: float = policy.DEFAULT_LAST_CALL_S
    join_timeout_s: float = policy.DEFAULT_JOIN_TIMEOUT_S
    stop_grace_s: float = policy.DEFAULT_STOP_GRACE_S
    restart_grace_s: float = policy.DEFAULT_RESTART_GRACE_S
    health: HealthPolicy | None = None
    is_idle: bool = False
    scans_checkpoints: bool = False
    last_step: int | None = None

    @property
    def is_standalone(self) -> bool:
        return self.settings.rdzv_backend == "alone"

    @property
    def has_embedded_backend(self) -> bool:
        return self.settings.rdzv_backend in ("c10d", "static")


@dataclass(frozen=True)
class JobSpec:
    name: str
    rendezvous: RendezvousSpec
    entrypoint: Entrypoint
    env: Mapping[str, str]
    logs: LogSpec = field(default_factory=LogSpec)
    role: str = "default"
    # Of the workers' store in a job of one node. Port 0 is a free one for each generation.
    master_addr: str = "localhost"
    master_port: int = 0
    stop_signals: tuple[str, ...] = DEFAULT_STOP_SIGNALS
    virtual_local_rank: bool = False
    cold: bool = False
    kernel_log: Path = Path("/dev/kmsg")
    snapshot_memory: int | None = None  # bytes on this node; None for what is free
    replica_rate: int = 1 << 30  # bytes a second from this node; 0 for no replicas
    resume: ResumeSpec | None = None
    fresh: bool = False  # the job may start from step 0 although it has saved before
    # For `sh -c`.
    self_test: str | None = None
    on_incident: str | None = None

    @property
    def sysfs(self) -> Path:
        return Path(self.env.get("ELASTICD_SYSFS", "/sys"))

    @property
    def is_under_slurm(self) -> bool:
        return "SLURM_JOB_ID" in self.env or "SLURM_PROCID" in self.env

    @property
    def local_world_size(self) -> int:
        return self.rendezvous.settings.nproc_per_node
