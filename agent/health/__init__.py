"""Observations of the node. Nothing here decides."""
