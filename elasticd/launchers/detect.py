"""Chooses the launcher from the environment."""

from collections.abc import Mapping

from elasticd.launchers.base import Launcher
from elasticd.launchers.slurm import SlurmLauncher


def detect_launcher(env: Mapping[str, str]) -> Launcher:
    # Slurm comes first. Where its nodes are pods, it is still Slurm that starts and stops the job.
    if env.keys() & {"SLURM_JOB_ID", "SLURM_PROCID", "SLURMD_NODENAME"}:
        return SlurmLauncher(env)
    if "KUBERNETES_SERVICE_HOST" in env:
        # This imports aiohttp, which is slow.
        from elasticd.launchers.kubernetes.launcher import KubernetesLauncher

        return KubernetesLauncher(env)
    return Launcher(env)
