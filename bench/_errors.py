class BenchError(Exception):
    """Ends the command with its message and no traceback."""

    status = 1


class UsageError(BenchError):
    status = 2
