"""The memory snapshots that workers hand to the agent."""
