"""Supervision of one node."""
