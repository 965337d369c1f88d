"""Finds the cause of a fault from worker exits, stalled ranks, busy shares and log lines."""
