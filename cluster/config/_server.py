"""KungFu's config server: one cluster config, kept in memory and served over HTTP."""

import asyncio
import hmac
import logging
from collections.abc import Callable

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.config._config import MAX_CONFIG_BYTES, ClusterConfig
from kungfu.cluster.config._source import CHALLENGE, ConfigServerError, write_token
from kungfu.cluster.network.http import HttpRequest, HttpResponse, HttpServer
from kungfu.transport.secret import HOW_TO_SHARE, PUBLIC_SECRET, default_secret

logger = logging.getLogger("kungfu")


def _text(status: int, message: str, *headers: tuple[str, str]) -> HttpResponse:
    return HttpResponse(status, f"{message}\n".encode(), headers=headers)


_HOW_TO_AUTHORIZE = f'Send the header "Authorization: Bearer SECRET". {HOW_TO_SHARE}'
_UNAUTHORIZED = _text(401, f"This needs the server's secret. {_HOW_TO_AUTHORIZE}", CHALLENGE)


class ConfigServer(HttpServer):
    """Serves one config on the caller's loop, where `config` may be read and set.

    `check` may refuse a valid config by raising `ValueError`.
    `on_change` is told of every write that succeeds. `/stop` exists only with `on_stop`.
    Anyone may read. Writing needs `secret`, which if empty stands for the default one.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 9100,
        *,
        endpoint: str = "/config",
        config: ClusterConfig | None = None,
        secret: bytes = b"",
        check: Callable[[ClusterConfig], None] = lambda config: None,
        on_change: Callable[[ClusterConfig | None], None],
        on_stop: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(host, port, self._route)
        self.config = config
        self._check = check
        self.path = endpoint
        self._secret = secret or default_secret()
        self._on_change = on_change
        self._on_stop = on_stop

    async def start(self) -> None:
        try:
            await super().start()
        except OSError as error:
            message = f"Cannot serve the config at {self.address}: {error.strerror}."
            raise ConfigServerError(message) from error

    async def _route(self, request: HttpRequest) -> HttpResponse:
        is_authorized = self._is_authorized(request)
        if request.path == "/stop" and self._on_stop is not None:
            return HttpResponse(200, then=self._on_stop) if is_authorized else _UNAUTHORIZED
        if request.path != self.path:
            return _text(404, f"There is nothing here. The config is at {self.path}.")
        if request.method in ("GET", "HEAD"):
            # A reader that offers a secret learns whether it could write.
            if b"authorization" in request.headers and not is_authorized:
                return _UNAUTHORIZED
            if self.config is None:
                return _text(404, "No config is set. PUT one.", CHALLENGE)
            return HttpResponse(200, self.config.to_json(), "application/json", (CHALLENGE,))
        if request.method not in ("PUT", "POST", "DELETE"):
            allowed = ("Allow", "GET, HEAD, PUT, POST, DELETE")
            return _text(405, "Use GET to read, PUT to replace or DELETE to unset.", allowed)
        if not is_authorized:
            return _UNAUTHORIZED
        if request.method == "PUT":
            return await self._put(request)
        self.config = None
        self._on_change(None)
        return _text(200, "The config is unset. To set one, use PUT.")

    async def _put(self, request: HttpRequest) -> HttpResponse:
        body = await request.read(MAX_CONFIG_BYTES)
        if body is None:
            return _text(413, f"The config is over the limit of {MAX_CONFIG_BYTES >> 20} MiB.")
        try:
            config = await asyncio.to_thread(ClusterConfig.parse, body)
        except ConfigurationError as error:
            logger.info("The config server refused a config: %s", error)
            return _text(400, str(error))
        if self.config is not None and not self.config.workers:
            return _text(403, "The config has no workers, so its job has ended. DELETE it first.")
        try:
            self._check(config)
        except ValueError as error:
            return _text(400, str(error))
        self.config = config
        self._on_change(config)
        return HttpResponse(200)

    def _is_authorized(self, request: HttpRequest) -> bool:
        scheme, _, given = request.headers.get(b"authorization", b"").partition(b" ")
        proofs = (self._secret, write_token(self._secret).encode())
        is_proved = any(hmac.compare_digest(given.strip(), proof) for proof in proofs)
        return self._secret == PUBLIC_SECRET or (scheme.lower() == b"bearer" and is_proved)
