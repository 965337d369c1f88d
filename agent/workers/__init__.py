"""Process trees, their logs and their environment."""
