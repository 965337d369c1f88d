"""Signed TCP messages between agents."""
