"""The `elasticd` command: run, serve, install-service and demo."""

from elasticd.cli.dispatch import main

__all__ = ["main"]
