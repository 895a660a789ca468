"""Combines the ranks' gradients, in buckets that are sent during backward."""
