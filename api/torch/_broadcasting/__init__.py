"""Copies a model, an optimizer or other state from one rank to the others."""
