"""The `elasticd` command: run, serve, install-service and demo."""

from elasticd.cli.startup import main

__all__ = ["main"]
