"""`kungfu-config-server`: serves the cluster config that a job under `-w` follows."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

from kungfu.cli._errors import CommandLineError, LaunchError, run_command, say
from kungfu.cli.flags import Flag, describe_flags, parse_flags, some_text, whole_number
from kungfu.cluster import ConfigurationError
from kungfu.cluster.config import ClusterConfig, ConfigServer, ConfigServerError, read_config_file
from kungfu.cluster.environment import parse_duration
from kungfu.transport.secret import default_secret, read_secret_file

__all__ = ["main"]

_NAME = "kungfu-config-server"


def _endpoint(text: str) -> str:
    path = "/" + text.removeprefix("/")
    if not re.fullmatch(r"[A-Za-z0-9_./~-]+", path) or path == "/stop":
        raise ValueError("expected a path such as /config, other than /stop")
    return path


def _config_file(text: str) -> ClusterConfig:
    try:
        return read_config_file(os.path.expanduser(text))
    except OSError as error:
        raise ValueError(f"cannot read {text!r}: {error.strerror}") from None


# fmt: off
_FLAGS = [
    Flag("host", "host", "ADDRESS", some_text,
         "The address to bind (default 127.0.0.1). For other hosts to reach the server, give "
         "one of this machine's, or 0.0.0.0 for all."),
    Flag("port", "port", "PORT", whole_number(0, 65535),
         "The port to bind (default 9100). 0 takes a free one."),
    Flag("endpoint", "endpoint", "PATH", _endpoint, "Where the config is (default /config)."),
    Flag("init", "config", "FILE", _config_file, "Start with the config in FILE, not with none."),
    Flag("ttl", "ttl", "DURATION", parse_duration,
         "Stop after this long, as in -ttl 2h (default 0: never)."),
    Flag("secret-file", "secret_file", "FILE", some_text,
         "Read the secret, which every write must prove, from FILE. The default is "
         "KUNGFU_JOB_SECRET, or else your own, in ~/.config/kungfu/secret."),
]
# fmt: on

_HELP = f"""\
usage: {_NAME} [flags]

Serves the list of a job's runners and workers. GET reads it, PUT replaces it, and
DELETE unsets it. A request for /stop ends the server. All but GET need the header
"Authorization: Bearer SECRET".
{describe_flags({"Flags": _FLAGS})}

Example:
  {_NAME} -init cluster.json &
  kungfu-run -w -config-server http://127.0.0.1:9100/config -np 2 python train.py"""


def _report(config: ClusterConfig | None) -> None:
    if config is None:
        say("No config is set.")
    else:
        say(f"The config has {len(config.workers)} worker(s), {len(config.runners)} runner(s).")


async def _serve(secret: bytes, ttl: float = 0, **options: Any) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    server = ConfigServer(secret=secret, on_change=_report, on_stop=stopped.set, **options)
    try:
        await server.start()
    except ConfigServerError as error:
        raise LaunchError(f"{error} Choose another with -host and -port.") from error
    say(f"Serving {server.url}")
    _report(server.config)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ttl or None):
            await stopped.wait()
    await server.close()


def _run(argv: Sequence[str]) -> None:
    values, rest = parse_flags(_FLAGS, argv, {})
    if rest:
        raise CommandLineError(f"unexpected {rest[0]!r}. To start with a file, write -init FILE")
    path = values.pop("secret_file", None)
    try:
        secret = read_secret_file(path, "-secret-file") if path else default_secret()
    except ConfigurationError as error:
        raise CommandLineError(str(error)) from None
    asyncio.run(_serve(secret, **values))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_NAME, _run, lambda: _HELP, argv)


if __name__ == "__main__":
    sys.exit(main())
