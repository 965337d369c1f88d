"""Signed TCP connections between agents: the core's messages, queries, and bulk transfers."""
