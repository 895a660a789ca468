"""A store in Redis, through the `redis` extra."""

from collections.abc import Sequence
from typing import Any

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.stores._store import Store, check_value

# Arguments: whether a value is expected, that value, and the new one.
_COMPARE_AND_SET = """
local expected = ARGV[1] == '1' and ARGV[2]
if redis.call('GET', KEYS[1]) ~= expected then return 0 end
redis.call('SET', KEYS[1], ARGV[3])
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

        def client(reply_timeout: float) -> Any:
            return redis.Redis.from_url(
                self.url.text,
                socket_timeout=reply_timeout,
                socket_connect_timeout=timeout,
                # A swap that is sent twice would report failure after it succeeded.
                retry=Retry(NoBackoff(), 0),
            )

        self._errors = redis.exceptions
        try:
            with client(timeout) as self._client:
                self._command("PING")
        except (ValueError, TypeError) as error:
            raise ConfigurationError(f"The rendezvous URL {self.url} is wrong: {error}") from error
        self._client = client(self.timeout)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._command("MGET", *map(self._scoped, keys))) if keys else []

    def set(self, key: str, value: bytes) -> None:
        self._command("SET", self._scoped(key), check_value(value))

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        arguments = (int(expected is not None), expected or b"", check_value(value))
        return bool(self._command("EVAL", _COMPARE_AND_SET, 1, self._scoped(key), *arguments))

    def delete(self, key: str) -> None:
        self._command("DEL", self._scoped(key))

    def close(self) -> None:
        self._client.close()

    def _command(self, *words: str | bytes | int) -> Any:
        try:
            return self._client.execute_command(*words)
        except self._errors.AuthenticationError as error:
            advice = "Write it as redis://USER:PASSWORD@HOST:PORT."
            raise self._error(f"refused the login ({error}). {advice}") from error
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            raise self._unreachable(error) from error
        except self._errors.RedisError as error:
            raise self._error(f"failed ({error}).") from error
