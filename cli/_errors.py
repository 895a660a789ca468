"""Errors that end a command with a message instead of a traceback."""


class LaunchError(Exception):
    """The job cannot start or go on."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class CommandLineError(LaunchError):
    """The command line is wrong, and nothing was started."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)
