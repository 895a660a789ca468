"""The id and secret by which a launcher's job is known."""

import os

from kungfu.cli._errors import CommandLineError
from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import UNNAMED_JOB
from kungfu.cluster.stores import parse_store_url
from kungfu.transport.secret import default_secret, read_secret, read_secret_file


def choose_job_id(given: str | None, rendezvous: str | None, *, is_private: bool) -> str:
    """The given id, or a default. A job is private if no other command needs to know its id."""
    if given:
        return given
    if is_private:
        return f"job-{os.urandom(6).hex()}"
    if rendezvous and parse_store_url(rendezvous).is_shared:
        raise CommandLineError(
            "jobs share that store, and are found in it by name. Give -job-id or set "
            "KUNGFU_JOB_ID: the same on every host, and another for each job"
        )
    return UNNAMED_JOB


def choose_secret(file: str | None, *, is_private: bool) -> bytes:
    """The secret of -secret-file or the environment. Else a private job gets a fresh one."""
    try:
        if file:
            return read_secret_file(file, "-secret-file")
        return (read_secret(os.environ) or fresh_secret()) if is_private else default_secret()
    except ConfigurationError as error:
        raise CommandLineError(str(error)) from error


def fresh_secret() -> bytes:
    return os.urandom(32).hex().encode()
