"""A real Kubernetes on this machine: the control plane alone, or a cluster that runs pods."""

from tests.kubernetes.cluster import Cluster
from tests.kubernetes.control_plane import ControlPlane
from tests.kubernetes.namespace import Namespace

__all__ = ["Cluster", "ControlPlane", "Namespace"]
