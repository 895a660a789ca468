"""Reads and writes all of a model's state, for broadcasts, commits and checkpoints."""
