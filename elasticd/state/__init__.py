"""The state directory: event journal, job file and goodput history."""
