"""Writes the journal and the job's record from a thread, so that a bad disk stalls nothing."""

import json
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct, field

from elasticd.agent import files
from elasticd.agent.core.model.cluster_state import PersistentState
from elasticd.errors import UsageError
from elasticd.state.directory import StateDir


class JobFile(Struct, frozen=True):
    rendezvous_key: str = field(
        name="rendezvous", default=""
    )  # the memory holds only for a job that meets in the same way
    peer_port: int = 0
    persistent_state: PersistentState = field(name="memory", default_factory=PersistentState)
    finished_digest: str = field(
        name="finished", default=""
    )  # the digest of a service's job that has succeeded or failed
    format: Literal[1] = 1


def load_job(state_dir: StateDir) -> JobFile:
    try:
        return msgspec.convert(json.loads(state_dir.job.read_bytes()), JobFile)
    except FileNotFoundError:
        return JobFile()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "damaged, or from a later release"
        raise UsageError(
            f"cannot read {state_dir.job} ({cause}): delete it to start with a fresh restart "
            "budget, which leaves the checkpoints as they are"
        ) from None


def quarantined_nodes(homes: Sequence[StateDir]) -> list[str]:
    """Takes the most recently used first. The last job that had a node has the last word on it."""
    is_out: dict[str, bool] = {}
    for home in reversed(homes):
        record = load_job(home).persistent_state.cluster_state
        is_out |= {m.peer.name: bool(m.quarantine) for m in record.members} if record else {}
    return sorted(filter(is_out.get, is_out))


def save_job(state_dir: StateDir, job: JobFile) -> None:
    files.write_atomically(state_dir.job, json.dumps(msgspec.to_builtins(job)), private=True)
    files.fsync_dir(state_dir.path)
