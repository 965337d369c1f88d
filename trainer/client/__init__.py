"""A worker's connection to its agent: phases, progress, interrupts and the step barrier."""
