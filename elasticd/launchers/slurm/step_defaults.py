"""Derives the nodes, ranks and rendezvous endpoint from the srun step."""

import os
import re
import socket
import zlib

from elasticd.agent.core.model import replace
from elasticd.config.settings import UserSettings
from elasticd.launchers.slurm import scontrol
from elasticd.launchers.slurm.step import SlurmStep

_RDZV_PORTS = range(20_000, 29_000)  # below torchrun's ports and the kernel's ephemeral range


def with_step_defaults(settings: UserSettings, step: SlurmStep) -> UserSettings:
    """Fills in, from the step, the settings that the user did not give."""
    given, nodes = settings.given, len(step.tasks_per_node)
    if "nproc_per_node" not in given:
        settings = replace(settings, nproc_per_node=step.local_tasks)
    if "nnodes" not in given:
        settings = replace(settings, nnodes=str(nodes))
    has_spares = nodes > 1 and given & {"rdzv_endpoint", "rdzv_backend"}
    if settings.nnodes in ("1", "1:1") and not has_spares:
        return settings  # as under torchrun, each node runs a job of its own
    has_address = bool(given & {"rdzv_endpoint", "master_addr"})
    if "node_rank" not in given:
        settings = replace(settings, node_rank=step.node_id)
    if "rdzv_id" not in given:
        # With an explicit address, each node may be in a step of its own. Leave out the step id.
        job_id = re.sub(r"\.\d+", "", step.name) if has_address else step.name
        settings = replace(settings, job_id=job_id)
    if has_address or settings.rdzv_backend not in ("static", "c10d"):
        return settings
    port = settings.master_port or _RDZV_PORTS[zlib.crc32(step.name.encode()) % len(_RDZV_PORTS)]
    return replace(
        settings,
        rdzv_backend="c10d",
        rdzv_endpoint=(f"{_node_address(step.first_node)}:{port}",),
        is_host=step.node_id == 0 if settings.is_host is None else settings.is_host,
    )


def _node_address(node: str) -> str:
    """Returns the node's name if it resolves, and otherwise its NodeAddr.

    The name is tried first, because a query from every node would burden the Slurm controller.
    """
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        return scontrol.show(os.environ, "node", node)[0].get("NodeAddr", node)
    return node
