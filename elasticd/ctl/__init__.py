"""The `elasticctl` command, a client of the daemon's control socket."""

from elasticd.ctl.parser import main

__all__ = ["main"]
