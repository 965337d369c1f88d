"""Output of workers and helper processes: routing, log files and the console."""
