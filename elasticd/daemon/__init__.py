"""The daemon around the agent: service loop, control API, status and metrics."""
