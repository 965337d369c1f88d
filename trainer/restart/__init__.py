"""Recovery within the surviving processes."""
