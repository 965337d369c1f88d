"""Reads the flags and files of other launchers, and refuses to run one inside elasticd."""
