"""Finds out whether srun has started elasticd on the nodes of a step, and describes that step."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elasticd.errors import UsageError

_FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # ids from here up belong to the batch script and to salloc


@dataclass(frozen=True)
class SlurmStep:
    name: str  # unique to this step and this attempt of the job
    first_node: str
    node_id: int
    tasks_per_node: tuple[int, ...]  # indexed by node id
    local_id: int

    @property
    def local_tasks(self) -> int:
        return self.tasks_per_node[self.node_id]


class _ProcessStat(NamedTuple):
    parent: str = ""
    has_terminal: bool = False


def detect_step(env: Mapping[str, str]) -> SlurmStep | None:
    """Returns None outside srun, and in a shell or a batch script, which run on one node only."""
    if "SLURM_STEP_NODELIST" not in env or _is_batch_script(env):
        return None
    try:
        step_id = int(env["SLURM_STEP_ID"])
        # The variable looks like 4(x2),3.
        groups = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        tasks = tuple(int(count) for count, nodes in groups for _ in range(int(nodes or 1)))
        step = SlurmStep(
            name=f"slurm-{env['SLURM_JOB_ID']}.{step_id}-{env.get('SLURM_RESTART_COUNT', 0)}",
            first_node=first_host(env["SLURM_STEP_NODELIST"]),
            node_id=range(len(tasks)).index(int(env["SLURM_NODEID"])),
            tasks_per_node=tasks,
            local_id=int(env["SLURM_LOCALID"]),
        )
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"srun's SLURM_* variables are incomplete ({error}): pass all of them on, or unset "
            "SLURM_STEP_NODELIST"
        ) from None
    is_shell = not 0 <= step_id < _FIRST_SPECIAL_STEP_ID or _is_interactive(step, env)
    return None if is_shell else step


def first_host(nodes: str) -> str:
    """Returns the first name in a Slurm host list such as rack[01-02]n[3,7],login."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _is_interactive(step: SlurmStep, env: Mapping[str, str]) -> bool:
    """Returns whether elasticd was typed into the shell of `srun --pty`.

    A step that is started from such a shell inherits SLURM_PTY_PORT, but has no terminal. A shell
    also differs from a script in that it gives each command a process group of its own.
    """
    if "SLURM_PTY_PORT" not in env:
        return False
    if step.tasks_per_node == (1,):
        return True
    task = env.get("SLURM_TASK_PID", "")
    has_terminal = _read_stat(task).has_terminal or _read_stat("self").has_terminal
    return has_terminal and str(os.getpgrp()) != task


def _is_batch_script(env: Mapping[str, str]) -> bool:
    """Returns whether the task is a batch script, which has the step variables of its submitter.

    Only the title of the task's parent shows that, as in "slurmstepd: [7.batch]".
    """
    parent = _read_stat(env.get("SLURM_TASK_PID", "")).parent
    return re.match(r"slurmstepd: \[\S+\.batch\b", _read_proc(parent, "cmdline")) is not None


def _read_stat(pid: str) -> _ProcessStat:
    fields = _read_proc(pid, "stat").rpartition(")")[2].split()
    return _ProcessStat(fields[1], fields[4] != "0") if fields else _ProcessStat()


def _read_proc(pid: str, name: str) -> str:
    """Returns an empty text for a process that is hidden, as from a container."""
    try:
        return Path("/proc", pid, name).read_text(errors="replace") if pid else ""
    except OSError:
        return ""
