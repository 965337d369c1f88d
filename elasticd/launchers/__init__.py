"""Integration with what starts the agent: Slurm, Kubernetes, or torchrun's rendezvous plugin.

`base.py` has the interface that each platform implements, and `detect.py` chooses the platform.
"""
