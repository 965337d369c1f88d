"""Converts the user's modules, optimizers and other objects to state dicts and back."""
