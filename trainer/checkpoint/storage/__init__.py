"""Checkpoints on disk: the format, the writer, commit, retention and fencing."""
