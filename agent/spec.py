"""What to run on this node. The command line and a config file both come down to this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntFlag
from pathlib import Path

from elasticd.agent.core.faults import HealthPolicy
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.launch_command import LaunchCommand
from elasticd.agent.core.settings import Settings
from elasticd.agent.foreign.layouts import Layout

Endpoint = tuple[str, int]


class Stream(IntFlag):
    """Numbered as in torchrun's --redirects and --tee."""

    NONE = 0
    STDOUT = 1
    STDERR = 2


class Entry(Enum):
    SCRIPT = "script"
    MODULE = "module"
    FUNCTION = "function"  # module:name
    PROGRAM = "program"  # not started through Python


@dataclass(frozen=True)
class Command:
    entry: Entry
    target: str
    args: tuple[str, ...]
    python: str

    @property
    def is_python(self) -> bool:
        return self.entry is not Entry.PROGRAM


@dataclass(frozen=True)
class Resumption:
    """Where another trainer saves, and how its arguments change once it has."""

    directory: Path
    layout: Layout
    # Each is a flag, and a word for each of its values.
    drop: tuple[tuple[str, ...], ...] = ()
    add: tuple[tuple[str, ...], ...] = ()
    fresh: bool = False


@dataclass(frozen=True)
class LogSpec:
    max_bytes: int = 128 << 20  # for each stream of each rank in each generation
    log_dir: Path | None = None
    # By local rank.
    redirects: Mapping[int, Stream] = field(default_factory=dict)
    tee: Mapping[int, Stream] = field(default_factory=dict)
    console_ranks: frozenset[int] | None = None
    prefix_template: str | None = None
    filters: Mapping[Stream, tuple[str, ...]] = field(default_factory=dict)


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
class ClusterSpec:
    job_id: str
    node_name: str
    settings: Settings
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
    command: LaunchCommand | None = None
    script: Path | None = None
    etcd: EtcdSpec = field(default_factory=EtcdSpec)
    last_call_s: float = Policy.last_call_s
    join_timeout_s: float = Policy.join_timeout_s
    stop_grace_s: float = Policy.stop_grace_s
    restart_grace_s: float = Policy.restart_grace_s
    health: HealthPolicy | None = None
    is_idle: bool = False
    surveys: bool = False
    last_step: int | None = None

    @property
    def is_alone(self) -> bool:
        return self.settings.rdzv_backend == "alone"

    @property
    def is_embedded(self) -> bool:
        return self.settings.rdzv_backend in ("c10d", "static")


@dataclass(frozen=True)
class JobSpec:
    name: str
    cluster: ClusterSpec
    command: Command
    env: Mapping[str, str]
    logs: LogSpec = field(default_factory=LogSpec)
    role: str = "default"
    # Of the workers' store in a job of one node. Port 0 is a free one for each generation.
    master_addr: str = "localhost"
    master_port: int = 0
    stop_signals: tuple[str, ...] = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    virtual_local_rank: bool = False
    cold: bool = False
    kernel_log: Path = Path("/dev/kmsg")
    snapshot_memory: int | None = None  # bytes on this node; None for what is free
    replica_rate: int = 1 << 30  # bytes a second from this node; 0 for no replicas
    resumption: Resumption | None = None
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
    def workers(self) -> int:
        return self.cluster.settings.nproc_per_node
