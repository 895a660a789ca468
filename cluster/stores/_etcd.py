"""A store in etcd 3.4 or later, through its JSON gateway. Keys and values travel as base64."""

import base64
import json
import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from kungfu.cluster._errors import StoreError, StoreUnreachableError
from kungfu.cluster.network._sockets import DARK_SECONDS, dial, fail_when_dark
from kungfu.cluster.stores._store import Store, check_value

# The default of etcd's --max-txn-ops.
_MOST_KEYS_PER_REQUEST = 128
_IS_ABSENT = {"result": "EQUAL", "target": "CREATE", "create_revision": "0"}


class EtcdStore(Store):
    """Makes a connection for each request, which leaves nothing for threads or forks to share."""

    def connect(self, timeout: float) -> None:
        self._ask("range", {"key": self._key("")}, timeout)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for start in range(0, len(keys), _MOST_KEYS_PER_REQUEST):
            batch = keys[start : start + _MOST_KEYS_PER_REQUEST]
            reads = [{"request_range": {"key": self._key(key)}} for key in batch]
            for response in self._post("txn", {"success": reads})["responses"]:
                # The gateway leaves out every field that is empty or false.
                found = response["response_range"].get("kvs")
                values.append(base64.b64decode(found[0].get("value", "")) if found else None)
        return values

    def set(self, key: str, value: bytes) -> None:
        self._post("put", {"key": self._key(key), "value": _encode(check_value(value))})

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        condition = {"key": self._key(key), "result": "EQUAL"}
        if expected is None:
            condition |= _IS_ABSENT
        else:
            condition |= {"target": "VALUE", "value": _encode(expected)}
        # By its receipt, a swap that is sent again knows that it has won.
        name = f"receipt/{os.urandom(8).hex()}"
        receipt = {"key": self._key(name)}
        write = {"key": self._key(key), "value": _encode(check_value(value))}
        swap = {
            "compare": [condition, receipt | _IS_ABSENT],
            "success": [{"request_put": write}, {"request_put": receipt}],
            "failure": [{"request_range": receipt}],
        }
        reply = self._post("txn", swap)
        if has_won := reply.get("succeeded") or "kvs" in reply["responses"][0]["response_range"]:
            self.delete(name)
        return bool(has_won)

    def delete(self, key: str) -> None:
        self._post("deleterange", {"key": self._key(key)})

    def _key(self, key: str) -> str:
        return _encode(self._scoped(key).encode())

    def _post(self, operation: str, request: dict[str, Any]) -> dict[str, Any]:
        return self._retrying(lambda: self._ask(operation, request, self.timeout))

    def _ask(self, operation: str, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        import http.client  # Slow to import, and few jobs need it.

        url = self.url
        not_etcd = f"What listens at {url} is not the plain HTTP gateway of etcd 3.4 or later"
        try:
            with closing(http.client.HTTPConnection(url.host, url.port)) as connection:
                connection.sock = dial(url.host, url.port, self.family, min(timeout, DARK_SECONDS))
                connection.sock.settimeout(timeout)
                fail_when_dark(connection.sock)
                connection.request("POST", f"/v3/kv/{operation}", json.dumps(request).encode())
                response = connection.getresponse()
                reply = json.loads(response.read())
        except (OSError, http.client.IncompleteRead) as error:
            raise self._unreachable(error) from error
        except (http.client.HTTPException, ValueError) as error:
            raise StoreError(f"{not_etcd}.") from error
        if not isinstance(reply, dict) or not reply.keys() & {"header", "message", "error"}:
            raise StoreError(f"{not_etcd}.")
        if response.status != http.HTTPStatus.OK:
            # A cluster that is electing its leader is "unavailable".
            passing = response.status == http.HTTPStatus.SERVICE_UNAVAILABLE
            kind = StoreUnreachableError if passing else StoreError
            raise self._error(f"failed ({reply.get('message') or reply}).", kind)
        return reply


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
