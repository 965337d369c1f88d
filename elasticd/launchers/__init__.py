"""Integration with other launchers: Slurm, and torchrun's rendezvous plugin."""
