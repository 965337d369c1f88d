"""Decides when to save and what each rank saves, with or without an agent."""
