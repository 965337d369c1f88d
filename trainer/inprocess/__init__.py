"""`@restartable`: restarts the training function without replacing its process."""
