"""The leader's response to crashes, hangs, stragglers and hardware faults."""
