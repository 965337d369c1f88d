"""Supervises the workers of one node, and agrees on the job with the other nodes."""
