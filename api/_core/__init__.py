"""The process's session, and the groups and handles that a script calls."""
