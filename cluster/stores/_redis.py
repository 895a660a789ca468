"""A store in Redis, through the `redis` extra."""

import os
import socket
import threading
from collections.abc import Sequence
from typing import Any

from kungfu.cluster._errors import ConfigurationError, StoreError, StoreUnreachableError
from kungfu.cluster.network._sockets import DARK_SECONDS
from kungfu.cluster.stores._store import Store, check_swap, check_value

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
# By a part of Redis's message.
_ADVICE = {
    "maxmemory": " Raise its maxmemory, or delete the keys of ended jobs under kungfu/.",
    "number of clients": " Raise its maxclients to four for each rank.",
}


class RedisStore(Store):
    """Wraps the Redis client, which after a fork leaves the parent's sockets alone by itself."""

    _is_sharded = False

    def connect(self, timeout: float) -> None:
        try:
            import redis
        except ImportError as error:
            raise ConfigurationError(
                f"The rendezvous store {self.url} needs the Redis client: pip install redis"
            ) from error
        self._errors = redis.exceptions
        self._kind: Any = redis.Redis
        self._own = threading.local()
        try:
            pool = self._client().connection_pool
            pool.connection_class(**pool.connection_kwargs)  # It checks the options, and no more.
        except (ValueError, TypeError, self._errors.RedisError) as error:
            raise ConfigurationError(f"The rendezvous URL {self.url} is wrong: {error}") from error
        try:
            # A cluster refuses keys of two slots in one request.
            self._ask("MGET", self._scoped("a"), self._scoped("b"))
        except StoreError as error:
            if "same slot" not in str(error):
                raise
            self._is_sharded = True
            # A proxy in front of the shards needs no other client.
            if self._ask("INFO", "cluster").get("cluster_enabled"):
                if pool.connection_kwargs.get("db"):
                    raise self._error("is a cluster, which has only database 0.") from error
                self._own.client.close()
                self._kind, self._own = redis.RedisCluster, threading.local()

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        values = self._command("MGET", *map(self._scoped, keys)) if keys else []
        return self._check_values(values, len(keys))

    def set(self, key: str, value: bytes) -> None:
        self._command("SET", self._scoped(key), check_value(value))

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        check_swap(expected, value)
        keys = self._scoped(key), self._scoped(f"receipt/{os.urandom(8).hex()}")
        lifetime = int(min(self.timeout, 86400)) + 60
        arguments = int(expected is not None), expected or b"", value, lifetime
        if (has_won := self._command("EVAL", _COMPARE_AND_SET, 2, *keys, *arguments)) not in (0, 1):
            raise self._garbled()
        return bool(has_won)

    def delete(self, key: str) -> None:
        self._command("DEL", self._scoped(key))

    def close(self) -> None:
        super().close()
        if client := getattr(self._own, "client", None):
            client.close()

    def _scoped(self, key: str) -> str:
        """On a cluster, braces round the job's id put all its keys in one slot.

        Elsewhere there are none, so that keys keep their spelling across releases.
        """
        root, job, rest = super()._scoped(key).split("/", 2)
        return f"{root}/{{{job}}}/{rest}" if self._is_sharded else f"{root}/{job}/{rest}"

    def _client(self) -> Any:
        """This thread's, since gevent's sockets serve only the thread that made them."""
        if not hasattr(self._own, "client"):
            from redis.backoff import NoBackoff
            from redis.retry import Retry

            # Redis is never slow, so a reply that is late stands for a connection that is dark.
            patience = min(self.timeout, DARK_SECONDS)
            # A request that we have given up on must not arrive after a later one.
            unsent = {socket.TCP_USER_TIMEOUT: max(1, int(500 * patience))}
            self._own.client = self._kind.from_url(
                self.url.text,
                socket_timeout=patience,
                socket_connect_timeout=patience,
                socket_keepalive=True,
                socket_keepalive_options=unsent,
                retry=Retry(NoBackoff(), 0),  # Its own would wait for a server that is gone.
            )
        return self._own.client

    def _command(self, *words: str | bytes | int) -> Any:
        return self._retrying(lambda: self._ask(*words))

    def _ask(self, *words: str | bytes | int) -> Any:
        errors = self._errors
        try:
            return self._client().execute_command(*words)
        except errors.AuthenticationError as error:
            advice = "Write it as redis://USER:PASSWORD@HOST:PORT."
            raise self._error(f"refused the login ({error}). {advice}") from error
        except (errors.ClusterError, errors.TryAgainError, errors.RedisClusterException) as error:
            raise self._unreachable(error) from error
        except (errors.ConnectionError, errors.TimeoutError) as error:
            # A cluster outlives a node that refuses the dial.
            cause = error if self._is_sharded else error.__context__ or error
            raise StoreUnreachableError(f"{self._unreachable(error)}{_advise(error)}") from cause
        except errors.RedisError as error:
            raise self._error(f"failed ({error!s:.300}).{_advise(error)}") from error
        except Exception as error:  # The client trusts what it reads.
            raise self._garbled() from error


def _advise(error: Exception) -> str:
    return next((advice for part, advice in _ADVICE.items() if part in str(error)), "")
