"""Loads a snapshot or a checkpoint into the live objects, at any world size."""
