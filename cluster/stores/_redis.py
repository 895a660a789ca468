"""A store in Redis, through the `redis` extra."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.network._sockets import DARK_SECONDS
from kungfu.cluster.stores._store import Store, check_value

# Keys: the value's, and a receipt by which a swap that is sent again knows that it has won.
# Arguments: whether a value is expected, that value, the new one, and the receipt's lifetime.
_COMPARE_AND_SET = """
if redis.call('EXISTS', KEYS[2]) == 1 then return 1 end
local expected = ARGV[1] == '1' and ARGV[2]
if redis.call('GET', KEYS[1]) ~= expected then return 0 end
redis.call('SET', KEYS[1], ARGV[3])
redis.call('SET', KEYS[2], '', 'EX', ARGV[4])
return 1
"""


class RedisStore(Store):
    """Wraps the Redis client, which after a fork leaves the parent's sockets alone by itself."""

    def connect(self, timeout: float) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise ConfigurationError(
                f"The rendezvous store {self.url} needs the Redis client: pip install redis"
            ) from error
        self._errors = redis.exceptions
        # Redis is never slow, so a reply that is late stands for a connection that is dark.
        patience = min(self.timeout, DARK_SECONDS)
        try:
            self._client: Any = redis.Redis.from_url(
                self.url.text,
                socket_timeout=patience,
                socket_connect_timeout=patience,
                # A request that we have given up on must not arrive after a later one.
                socket_keepalive=True,
                socket_keepalive_options={socket.TCP_USER_TIMEOUT: max(1, int(500 * patience))},
                retry=Retry(NoBackoff(), 0),  # Its own would wait for a server that is gone.
            )
            self._ask("PING")
        except (ValueError, TypeError) as error:
            raise ConfigurationError(f"The rendezvous URL {self.url} is wrong: {error}") from error

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._command("MGET", *map(self._scoped, keys))) if keys else []

    def set(self, key: str, value: bytes) -> None:
        self._command("SET", self._scoped(key), check_value(value))

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        keys = self._scoped(key), self._scoped(f"receipt/{os.urandom(8).hex()}")
        lifetime = int(min(self.timeout, 86400)) + 60
        arguments = int(expected is not None), expected or b"", check_value(value), lifetime
        return bool(self._command("EVAL", _COMPARE_AND_SET, 2, *keys, *arguments))

    def delete(self, key: str) -> None:
        self._command("DEL", self._scoped(key))

    def close(self) -> None:
        super().close()
        self._client.close()

    def _command(self, *words: str | bytes | int) -> Any:
        return self._retrying(lambda: self._ask(*words))

    def _ask(self, *words: str | bytes | int) -> Any:
        try:
            return self._client.execute_command(*words)
        except self._errors.AuthenticationError as error:
            advice = "Write it as redis://USER:PASSWORD@HOST:PORT."
            raise self._error(f"refused the login ({error}). {advice}") from error
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            raise self._unreachable(error) from error.__context__ or error
        except self._errors.RedisError as error:
            raise self._error(f"failed ({error}).") from error
