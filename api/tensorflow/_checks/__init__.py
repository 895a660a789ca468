"""Finds the mistakes that would make synchronous training silently wrong."""
