"""Turns command-line flags or a TOML file into a validated DaemonConfig."""
