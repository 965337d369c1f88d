"""Chooses the rendezvous backends of a job."""

from elasticd.agent.rendezvous.backends.base import MemoryBackend, RendezvousBackend
from elasticd.agent.rendezvous.backends.c10d import C10dBackend
from elasticd.agent.rendezvous.backends.etcd import EtcdBackend
from elasticd.agent.rendezvous.backends.file import FileBackend
from elasticd.agent.rendezvous.backends.kubernetes import KubernetesBackend
from elasticd.agent.spec import RendezvousSpec


def create_backends(spec: RendezvousSpec) -> list[RendezvousBackend]:
    """Returns the job's backends. The first is the primary one: only it can start a new run."""
    if spec.is_standalone:
        return [MemoryBackend()]
    if spec.settings.rdzv_backend == "etcd":
        return [EtcdBackend(spec.endpoints, spec.job_id, spec.etcd, spec.settings.node_timeout)]
    if spec.kubernetes:
        return [KubernetesBackend(spec.kubernetes, spec.job_id, spec.settings.node_timeout)]
    # c10d and static jobs publish their state at every endpoint, and in the discovery file.
    backends: list[RendezvousBackend] = [
        C10dBackend(endpoint, spec.job_id) for endpoint in spec.endpoints
    ]
    if spec.discovery_file:
        backends.append(FileBackend(spec.discovery_file))
    return backends
