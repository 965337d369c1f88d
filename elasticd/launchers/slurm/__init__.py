"""The launcher for an agent that runs in a Slurm job.

`launcher.py` connects the other modules. It hands the config and the agent plain data, so that
they need not know Slurm.
"""

from elasticd.launchers.slurm.launcher import SlurmLauncher

__all__ = ["SlurmLauncher"]
