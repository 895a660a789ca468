"""The launch commands' flags: their parser, and the options that they set."""

from kungfu.cli.flags._options import ELASTIC_ONLY as ELASTIC_ONLY
from kungfu.cli.flags._options import SECTIONS as SECTIONS
from kungfu.cli.flags._options import VARIABLES as VARIABLES
from kungfu.cli.flags._options import LaunchOptions as LaunchOptions
from kungfu.cli.flags._parser import Flag as Flag
from kungfu.cli.flags._parser import boolean as boolean
from kungfu.cli.flags._parser import describe_flags as describe_flags
from kungfu.cli.flags._parser import parse_flags as parse_flags
from kungfu.cli.flags._parser import some_text as some_text
from kungfu.cli.flags._parser import suggest as suggest
from kungfu.cli.flags._parser import whole_number as whole_number
from kungfu.cli.flags._refused import REFUSED as REFUSED
from kungfu.cli.flags._values import LOG_LEVELS as LOG_LEVELS
from kungfu.cli.flags._values import existing_file as existing_file
from kungfu.cli.flags._values import job_name as job_name
from kungfu.cli.flags._values import store_url as store_url
