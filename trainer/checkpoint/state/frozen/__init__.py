"""Leaves frozen weights out of a saved state, for `TrainableOnly`.

selection   decides which entries of a state dict may be left out
weights     replaces those entries by their digests, and checks the digests at a restore
"""
