"""`kungfu-run` and its kin: a file for each command, and a folder for each part that they share."""

from kungfu.cli._errors import CommandLineError as CommandLineError
from kungfu.cli._errors import HelpRequested as HelpRequested
from kungfu.cli._errors import LaunchError as LaunchError
from kungfu.cli._errors import VersionRequested as VersionRequested
from kungfu.cli._errors import run_command as run_command
