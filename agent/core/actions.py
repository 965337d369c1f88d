"""What the core asks the agent to do, in order."""

from dataclasses import dataclass
from typing import Any

from elasticd.agent.core.faults import Quarantine
from elasticd.agent.core.messages import Message, Notice
from elasticd.agent.core.record import Record, Resume
from elasticd.agent.core.scout import Purpose
from elasticd.agent.core.stock import Directive


@dataclass(frozen=True)
class Prepare:
    """Open a port for the store of the generation after this one. Answered by `Prepared`."""

    generation: int


@dataclass(frozen=True)
class StartWorkers:
    run: str
    generation: int
    restarts: int
    seat: int
    size: int
    master: str
    cold_reason: str | None  # set if they must not be forked from the template
    resume: Resume | None = None
    kept: tuple[int, ...] = ()  # the local ranks whose processes go on


@dataclass(frozen=True)
class SignalWorkers:
    signal: int
    kept: frozenset[int] = frozenset()  # these ranks are to unwind instead


@dataclass(frozen=True)
class Inspect:
    """Look at quiet workers. Answered by `WorkerSampled` and, if it can, `WorkerLooked`."""

    ranks: tuple[int, ...]
    deep: tuple[int, ...]  # read these ranks' flight recorders too


@dataclass(frozen=True)
class Examine:
    """Save every worker's stack and flight record. Answered by `Examined`."""

    number: int


@dataclass(frozen=True)
class CheckHealth:
    """Have the detectors look now. Answered by `Checked`."""


@dataclass(frozen=True)
class SelfTest:
    """Tell of all that is wrong with the node, known or not. Answered by `Tested`."""

    number: int


@dataclass(frozen=True)
class TakeSurvey:
    """Look at another trainer's checkpoints. Answered by `Surveyed`."""

    purpose: Purpose


@dataclass(frozen=True)
class Direct:
    """Do with the snapshots as the leader says."""

    directive: Directive


@dataclass(frozen=True)
class Note:
    """An entry for the journal."""

    time: float
    type: str
    generation: int
    details: dict[str, Any]
    is_history: bool = False  # from before this agent knew the job


@dataclass(frozen=True)
class Send:
    address: str
    message: Message


@dataclass(frozen=True)
class Memory:
    """What an agent keeps on disk."""

    record: Record | None = None
    committed: bool = False
    promised: int = 0  # it follows no leader of a lower epoch
    noted: int = 0  # the number of the last entry in its journal
    quarantine: Quarantine | None = None


@dataclass(frozen=True)
class Remember:
    memory: Memory
    binding: bool  # it has to be on disk before another message is sent


@dataclass(frozen=True)
class Watch:
    """Whether to report what the stores hold. A follower has no need to."""

    on: bool


@dataclass(frozen=True)
class Swap:
    """Write to a store if it still holds that version. Answered by `Swapped`."""

    store: int
    version: str
    notice: Notice


@dataclass(frozen=True)
class Attend:
    """Renew the leader's lease."""


ClusterAction = Send | Remember | Watch | Swap | Attend
HealthAction = Inspect | Examine | CheckHealth | SelfTest
LocalAction = Prepare | StartWorkers | SignalWorkers | TakeSurvey | Direct | Note | HealthAction
Action = ClusterAction | LocalAction
