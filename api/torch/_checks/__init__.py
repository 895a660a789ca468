"""Checks that the ranks together take the steps that one process would."""
