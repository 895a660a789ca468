"""How a rank behaves, as opposed to who it is. docs/reference/launcher.md lists the variables."""

import logging
import os
import socket
from dataclasses import dataclass

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment._job import Job
from kungfu.cluster.environment._variables import Environ, read_choice, read_duration, read_text
from kungfu.transport import TLS, Router, join_address

_BOOLEANS = dict.fromkeys(["1", "true", "on", "yes"], True)
_BOOLEANS |= dict.fromkeys(["0", "false", "off", "no"], False)
_FAMILIES = {"4": socket.AF_INET, "6": socket.AF_INET6}
_LOG_LEVELS: dict[str, int | None] = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
_TLS_VARIABLES = ("KUNGFU_TLS_CERT", "KUNGFU_TLS_KEY", "KUNGFU_TLS_CA")


@dataclass(frozen=True)
class Settings:
    """A rank's settings. Durations are seconds, and `tls` is certificate, key and authority."""

    timeout: float = 30 * 60.0
    stall_warning: float = 30.0
    link_timeout: float = 30.0
    join_timeout: float = 5 * 60.0
    strategy: str = "AUTO"
    shared_memory: bool = True
    family: socket.AddressFamily = socket.AF_UNSPEC
    tls: tuple[str, str, str] | None = None
    tuning_file: str | None = None
    log_level: int | None = None
    monitoring: bool = False
    monitoring_period: float = 1.0
    encrypt: bool = False

    @classmethod
    def from_environ(cls, environ: Environ) -> "Settings":
        eager = read_choice(environ, "KUNGFU_CONFIG_ENABLE_STALL_DETECTION", _BOOLEANS, False)
        stall_warning = 3.0 if eager else cls.stall_warning
        join_variable = "KUNGFU_JOIN_TIMEOUT"
        if read_text(environ, join_variable) is None:
            join_variable = "KUNGFU_CONFIG_WAIT_RUNNER_TIMEOUT"
        return cls(
            timeout=read_duration(environ, "KUNGFU_TIMEOUT", cls.timeout),
            stall_warning=read_duration(environ, "KUNGFU_STALL_WARNING", stall_warning),
            link_timeout=read_duration(environ, "KUNGFU_LINK_TIMEOUT", cls.link_timeout),
            join_timeout=read_duration(environ, join_variable, cls.join_timeout),
            strategy=read_text(environ, "KUNGFU_ALLREDUCE_STRATEGY") or cls.strategy,
            shared_memory=read_choice(environ, "KUNGFU_SHARED_MEMORY", _BOOLEANS, True),
            family=read_family(environ),
            tls=_read_tls(environ),
            tuning_file=read_text(environ, "KUNGFU_TUNING"),
            log_level=read_choice(environ, "KUNGFU_CONFIG_LOG_LEVEL", _LOG_LEVELS, None),
            monitoring=read_choice(environ, "KUNGFU_CONFIG_ENABLE_MONITORING", _BOOLEANS, False),
            monitoring_period=max(
                read_duration(environ, "KUNGFU_CONFIG_MONITORING_PERIOD", 1), 0.01
            ),
            encrypt=read_encrypt(environ),
        )


def make_router(job: Job, settings: Settings) -> Router:
    return Router(
        join_address(job.host, job.port),
        secret=job.secret,
        job_id=job.job_id,
        version=job.version,
        shared_memory=settings.shared_memory,
        timeout=settings.timeout,
        link_timeout=settings.link_timeout,
        tls=settings.tls and TLS(*settings.tls),
        encrypt=settings.encrypt,
        family=settings.family,
    )


def read_encrypt(environ: Environ) -> bool:
    return read_choice(environ, "KUNGFU_ENCRYPT", _BOOLEANS, False)


def read_family(environ: Environ) -> socket.AddressFamily:
    return read_choice(environ, "KUNGFU_IP_FAMILY", _FAMILIES, socket.AF_UNSPEC)


def _read_tls(environ: Environ) -> tuple[str, str, str] | None:
    paths = {name: read_text(environ, name) or "" for name in _TLS_VARIABLES}
    if not any(paths.values()):
        return None
    if unset := [name for name, path in paths.items() if not path]:
        raise ConfigurationError(
            f"TLS needs a certificate, its key and their authority: set {' and '.join(unset)} too."
        )
    for name, path in paths.items():
        if os.path.isdir(path) or not os.access(path, os.R_OK):
            raise ConfigurationError(f"{name} is {path!r}, which is not a readable file.")
    certificate, key, authority = paths.values()
    return certificate, key, authority
