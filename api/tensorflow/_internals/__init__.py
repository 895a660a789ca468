"""Every use of a framework's private interfaces, and every patch of it: one file for each."""
