from msgspec import Struct

from elasticd.agent.core.model.cluster_state import Peer
from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.core.model.launch_command import LaunchCommand
from elasticd.agent.core.model.settings import JobSettings

DEFAULT_LAST_CALL_S = 3.0
DEFAULT_JOIN_TIMEOUT_S = 600.0
DEFAULT_STOP_GRACE_S = 30.0
DEFAULT_RESTART_GRACE_S = 3.0


class AgentPolicy(Struct, frozen=True):
    me: Peer
    settings: JobSettings
    # An external store decides who leads and what is committed. An embedded one dies with its
    # host, so there a majority of the nodes decides, and the stores only tell where the job is.
    commits_via_backend: bool = True
    last_call_s: float = DEFAULT_LAST_CALL_S
    join_timeout_s: float = DEFAULT_JOIN_TIMEOUT_S
    stop_grace_s: float = DEFAULT_STOP_GRACE_S
    restart_grace_s: float = DEFAULT_RESTART_GRACE_S
    health: HealthPolicy | None = None  # None where another launcher owns the workers
    is_idle: bool = False  # there is nothing to run, only the node to watch
    scans_checkpoints: bool = False  # another trainer's checkpoints are followed
    last_step: int | None = None  # an exit before it is no success
    launch_command: LaunchCommand | None = None  # None where the nodes' commands are not compared
