"""Process trees that the agent starts: their environment, the IPC server and the fork server."""
