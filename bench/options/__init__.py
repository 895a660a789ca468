"""The command line: its flags, and all that can be refused before a job starts."""

from kungfu.bench.options._checks import Options as Options
from kungfu.bench.options._checks import check_outputs as check_outputs
from kungfu.bench.options._checks import parse_options as parse_options
from kungfu.bench.options._flags import describe_command as describe_command
