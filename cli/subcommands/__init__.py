"""The commands of `kungfu-ctl`."""

from kungfu.cli.subcommands._doctor import DOCTOR as DOCTOR
from kungfu.cli.subcommands._resize import RESIZE as RESIZE
from kungfu.cli.subcommands._status import STATUS as STATUS
from kungfu.cli.subcommands._status import format_status as format_status
from kungfu.cli.subcommands._subcommand import JOB_FLAGS as JOB_FLAGS
from kungfu.cli.subcommands._subcommand import Subcommand as Subcommand
