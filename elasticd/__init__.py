"""A fault-tolerant elastic training daemon."""

__version__ = "0.1.0"
