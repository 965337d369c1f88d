"""Tracks a worker's imports, and preloads them in the fork server."""
