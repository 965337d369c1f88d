"""The protocol between the agent and the processes that it starts."""
