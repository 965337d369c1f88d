"""Holds the workers' memory snapshots, replicates them, and serves them for restores and saves."""
