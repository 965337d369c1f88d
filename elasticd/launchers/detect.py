"""Chooses the launcher from the environment."""

from collections.abc import Mapping

from elasticd.launchers.base import Launcher
from elasticd.launchers.kubernetes import KubernetesLauncher
from elasticd.launchers.slurm import SlurmLauncher


def detect_launcher(env: Mapping[str, str]) -> Launcher:
    # Slurm comes first. Where its nodes are pods, it is still Slurm that starts and stops the job.
    if "SLURM_JOB_ID" in env or "SLURM_PROCID" in env:
        return SlurmLauncher(env)
    if "KUBERNETES_SERVICE_HOST" in env:
        return KubernetesLauncher(env)
    return Launcher(env)
