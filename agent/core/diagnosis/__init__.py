"""Diagnoses faults: the root cause of a crash, hangs, stragglers, and errors in logs."""
