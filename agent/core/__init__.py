"""The decisions: (state, event) -> (state, actions). No I/O, clock, randomness or torch."""
