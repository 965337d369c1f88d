"""The checkpoints of other trainers, which the agent can only look at from outside."""
