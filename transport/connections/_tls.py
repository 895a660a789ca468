"""A router's TLS settings, and the errors of TLS. The work is done in C, by OpenSSL.

On TCP, TLS comes before our own handshake, and an acceptor knows it by its first byte. A key that
is derived from the secret serves as a pre-shared key, to which TLS adds a key exchange.
"""

import errno
import hmac
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kungfu.native import ffi, lib
from kungfu.transport.errors import HandshakeError, TransportError
from kungfu.transport.secret import HOW_TO_SHARE, PUBLIC_SECRET

SAME_ENCRYPTION = "Every member needs the same release, KUNGFU_ENCRYPT (encrypt=) and use of tls=."


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files. Each end accepts any certificate that `authority` has signed."""

    certificate: str | os.PathLike[str]
    key: str | os.PathLike[str]
    authority: str | os.PathLike[str]


class TlsContext:
    """A router's certificates or, with none, a key that is derived from its secret."""

    def __init__(self, tls: TLS | None, secret: bytes) -> None:
        self._has_certificates = tls is not None
        if tls is not None:
            arguments = [ffi.NULL, *(_readable(role, path) for role, path in vars(tls).items())]
        elif secret == PUBLIC_SECRET:
            raise TransportError(
                f"encryption is keyed from the secret, and anyone knows {secret.decode()!r}. "
                "Use a secret of your own, or certificates."
            )
        else:
            arguments = [hmac.new(secret, b"KungFu TLS key", "sha256").digest(), *[ffi.NULL] * 3]
        problem = ffi.new("kf_tls_problem *")
        if not (native := lib.kf_tls_context_new(*arguments, problem)):
            raise TransportError(_explain_setup(tls, problem.kind, _text(problem.reason)))
        self.native = ffi.gc(native, lib.kf_tls_context_free)

    def explain(self, session: Any, code: int) -> Exception:
        """The error for a call on `session` that returned -`code` during a handshake."""
        if code not in (errno.EBADMSG, errno.ECONNABORTED) or not lib.kf_tls_failure(session):
            return OSError(code, os.strerror(code))
        reason = _text(lib.kf_tls_failure(session))
        refusal = lib.kf_tls_certificate_failure(session)
        advice = "Every member needs a current certificate from the same authority."
        if code == errno.ECONNABORTED and self._has_certificates:
            cause = f"it rejected our certificate, or has none ({reason})"
        elif code == errno.ECONNABORTED:
            cause, advice = f"the job secret differs ({reason})", HOW_TO_SHARE
        elif refusal and self._has_certificates:
            cause = f"our authority does not vouch for its certificate ({_text(refusal)})"
        else:
            cause = "it uses certificates" if refusal else f"it does not seem to use TLS ({reason})"
            advice = SAME_ENCRYPTION
        return HandshakeError(f"TLS failed: {cause}. {advice}")


def _text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def _readable(role: str, path: str | os.PathLike[str]) -> bytes:
    try:
        open(path, "rb").close()
    except OSError as error:
        raise TransportError(f"cannot read the TLS {role} {path}: {error.strerror}") from error
    return os.fsencode(path)


def _explain_setup(tls: TLS | None, kind: int, reason: str) -> str:
    if tls is None or kind == lib.KF_TLS_NO_LIBRARY:
        return f"cannot set up TLS ({reason}). Install OpenSSL 3, such as Debian's libssl3."
    if kind == lib.KF_TLS_BAD_AUTHORITY:
        return f"the TLS authority {tls.authority} is no PEM certificate"
    if b"ENCRYPTED" in Path(tls.key).read_bytes():
        return f"the TLS key {tls.key} has a passphrase. Give one without."
    return (
        f"the TLS certificate {tls.certificate} and key {tls.key} are not a matching pair of "
        f"PEM files: {reason}"
    )
