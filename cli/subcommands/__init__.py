"""The commands of `kungfu-ctl`."""

from kungfu.cli.subcommands._doctor import DOCTOR
from kungfu.cli.subcommands._resize import RESIZE
from kungfu.cli.subcommands._status import STATUS
from kungfu.cli.subcommands._subcommand import JOB_FLAGS, Subcommand

__all__ = ["DOCTOR", "JOB_FLAGS", "RESIZE", "STATUS", "Subcommand"]
