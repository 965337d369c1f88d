"""The training loop, losses, reference cache, run signature and metrics."""
