"""The thread in each worker that reports progress, stacks and errors to the agent."""
