"""The secret that routers, stores and config servers use when their caller passes none."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Mapping
from typing import BinaryIO

from kungfu.transport.errors import ConfigurationError
from kungfu.transport.text import decode_text

__all__ = [
    "HOW_TO_SHARE",
    "PUBLIC_SECRET",
    "default_secret",
    "read_secret",
    "read_secret_file",
]


# Everybody knows this one, so choosing it is how to run open. No handshake needs a second mode.
PUBLIC_SECRET = b"insecure"
HOW_TO_SHARE = (
    "Give every host the same secret: copy ~/.config/kungfu/secret to each, or set "
    "KUNGFU_JOB_SECRET or KUNGFU_JOB_SECRET_FILE on all."
)
_LONGEST_FILE = 4096


def default_secret() -> bytes:
    """The secret that the environment names, or else the user's own. Never empty."""
    return read_secret(os.environ) or _user_secret()


def read_secret(environ: Mapping[str, str]) -> bytes:
    """The secret in KUNGFU_JOB_SECRET, else in KUNGFU_JOB_SECRET_FILE, else `b""`."""
    # Trimmed like the file, so that a secret is the same whichever way it reaches a host.
    if secret := os.fsencode(environ.get("KUNGFU_JOB_SECRET", "")).strip():
        return secret
    path = environ.get("KUNGFU_JOB_SECRET_FILE")
    return read_secret_file(path, "KUNGFU_JOB_SECRET_FILE") if path else b""


def read_secret_file(path: str, setting: str) -> bytes:
    """The secret in the file that the variable or flag `setting` names."""
    subject = f"{setting} is {path!r}, which"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _read(file, subject)
    except OSError as error:
        raise ConfigurationError(f"{subject} cannot be read: {error.strerror}.") from error


def _user_secret() -> bytes:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    path = os.path.join(folder, "kungfu", "secret")
    try:
        if not os.path.isabs(path):
            raise OSError("this user has no home folder")
        if not os.path.lexists(path):
            _create(path)
        # Without O_NONBLOCK, opening a pipe would wait for ever.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            _check_private(os.fstat(file.fileno()))
            return _read(file, f"The secret file {path}")
    except OSError as error:
        raise ConfigurationError(
            f"No secret was given, and none can be kept in {path}: {error.strerror or error}. "
            "Mend that, or set KUNGFU_JOB_SECRET or KUNGFU_JOB_SECRET_FILE, the same on every host."
        ) from error


def _create(path: str) -> None:
    """Links a finished file into place. Of many processes one wins, also over NFS."""
    folder = os.path.dirname(path)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".secret-") as draft:
        print(os.urandom(32).hex(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _check_private(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    if status.st_uid != os.geteuid():
        raise OSError("it belongs to another user")
    if status.st_mode & 0o077:
        raise OSError("other users have access to it, and its mode must be 0600")


def _read(file: BinaryIO, subject: str) -> bytes:
    content = file.read(_LONGEST_FILE + 1)
    if len(content) > _LONGEST_FILE:
        raise ConfigurationError(f"{subject} is over the limit of {_LONGEST_FILE} bytes.")
    if not (secret := _secret_in(content)):
        raise ConfigurationError(f"{subject} is empty. Fill it with `openssl rand -hex 32`.")
    return secret


def _secret_in(content: bytes) -> bytes:
    """Drops what editors add. Random bytes become hex, which a variable can carry."""
    try:
        text = decode_text(content, errors="strict")
    except UnicodeDecodeError:
        return content.hex().encode()
    return content.hex().encode() if "\0" in text else text.encode().strip()
