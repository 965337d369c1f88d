"""Determines how each tensor is sharded or replicated across ranks."""
