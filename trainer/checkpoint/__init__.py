"""Saves training state to in-memory snapshots and DCP checkpoints, and restores it."""
