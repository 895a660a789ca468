"""Runs a process group's calls in order, and completes their `Work` objects and futures."""
