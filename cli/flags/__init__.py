"""The launch commands' flags: their parser, and the options that they set."""

from kungfu.cli.flags._options import ELASTIC_ONLY, REFUSED, SECTIONS, VARIABLES, LaunchOptions
from kungfu.cli.flags._parser import (
    Flag,
    boolean,
    describe_flags,
    parse_flags,
    some_text,
    suggest,
    whole_number,
)
from kungfu.cli.flags._values import LOG_LEVELS, existing_file, job_name, store_url

__all__ = [
    "ELASTIC_ONLY",
    "LOG_LEVELS",
    "REFUSED",
    "SECTIONS",
    "VARIABLES",
    "Flag",
    "LaunchOptions",
    "boolean",
    "describe_flags",
    "existing_file",
    "job_name",
    "parse_flags",
    "some_text",
    "store_url",
    "suggest",
    "whole_number",
]
