"""KungFu's cluster config: where the runners and the workers listen. docs/reference/launcher.md.

    {"Runners": [{"IPv4": 2130706433, "Port": 38080}],
     "Workers": [{"IPv4": 2130706433, "Port": 10000}]}

The format is KungFu's, so it carries no version of ours. As in Go, keys match in any case,
unknown keys are ignored, and `null` is an empty list.
"""

import ipaddress
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment import MAX_JOB_SIZE
from kungfu.cluster.hosts._host_list import parse_name
from kungfu.transport import join_address
from kungfu.transport.text import decode_text, remove_invisible_marks

MAX_CONFIG_BYTES = 4 << 20

_ENTRY = '{"IPv4": "10.0.0.2", "Port": 10000}'


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return join_address(self.host, self.port)


@dataclass(frozen=True)
class ClusterConfig:
    """A valid list of runners and workers. Making an invalid one raises `ConfigurationError`."""

    runners: tuple[Endpoint, ...]
    workers: tuple[Endpoint, ...]

    def __post_init__(self) -> None:
        _check_count(len(self.workers), "workers")
        hosts = Counter(runner.host for runner in self.runners)
        for host, count in hosts.items():
            if count > 1:
                raise ConfigurationError(f"{host} has {count} runners. Keep one on each host.")
        for endpoint, count in Counter([*self.runners, *self.workers]).items():
            if count > 1:
                raise ConfigurationError(
                    f"{endpoint} is listed {count} times. "
                    "Give each runner and worker a port of its own."
                )
            if endpoint.host not in hosts:
                raise ConfigurationError(
                    f"The worker {endpoint} has no runner. Add {endpoint.host} to Runners."
                )

    @classmethod
    def parse(cls, data: bytes) -> "ClusterConfig":
        if len(data) > MAX_CONFIG_BYTES:
            raise ConfigurationError(
                f"The config is over the limit of {MAX_CONFIG_BYTES >> 20} MiB."
            )
        fields = _fields(_load(data), "The config", '{"Runners": [...], "Workers": [...]}')
        return cls(_endpoints(fields, "Runners"), _endpoints(fields, "Workers"))

    def to_json(self) -> bytes:
        lists = {"Runners": self.runners, "Workers": self.workers}
        plain = {key: [_entry(each) for each in endpoints] for key, endpoints in lists.items()}
        return json.dumps(plain, separators=(",", ":")).encode() + b"\n"


def _check_count(count: int, what: str) -> None:
    if count > MAX_JOB_SIZE:
        raise ConfigurationError(f"{count} {what} are over the limit of {MAX_JOB_SIZE}.")


class _JsonObject(tuple[tuple[str, Any], ...]):
    """A JSON object as its pairs, since a dictionary would hide a repeated key."""


def _load(data: bytes) -> Any:
    # A copy from a web page brings no-break spaces.
    text = remove_invisible_marks(decode_text(data)).replace("\xa0", " ")
    if not text.strip():
        raise ConfigurationError("The config is empty. It must list Runners and Workers.")
    try:
        return json.loads(text, object_pairs_hook=_JsonObject)
    except json.JSONDecodeError as error:
        raise ConfigurationError(
            f"The config is not JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            "Use UTF-8, straight double quotes, no comments, and no comma before ] or }."
        ) from None
    except (RecursionError, ValueError):
        raise ConfigurationError("The config nests too deeply, or has too long a number.") from None


def _fields(value: Any, where: str, form: str) -> dict[str, Any]:
    if not isinstance(value, _JsonObject):
        raise ConfigurationError(f"{where} is {_show(value)}, but must look like {form}.")
    fields = {}
    for key, item in value:
        if key.lower() in fields:
            raise ConfigurationError(f"{where} gives {_show(key)} twice. Keep one.")
        fields[key.lower()] = item
    return fields


def _endpoints(fields: dict[str, Any], key: str) -> tuple[Endpoint, ...]:
    # Go would read a misspelt "Workers" as none at all, which ends the job.
    if key.lower() not in fields:
        raise ConfigurationError(f'The config has no "{key}". For none, write "{key}": [].')
    entries = [] if fields[key.lower()] is None else fields[key.lower()]
    if not isinstance(entries, list):
        raise ConfigurationError(f"{key} is {_show(entries)}, but must be a list: [{_ENTRY}].")
    _check_count(len(entries), key.lower())
    return tuple(_endpoint(entry, f"{key}[{index}]") for index, entry in enumerate(entries))


def _endpoint(entry: Any, where: str) -> Endpoint:
    fields = _fields(entry, where, _ENTRY)
    if "port" not in fields or ("ipv4" in fields) == ("host" in fields):
        raise ConfigurationError(f"{where} needs a Port, and either IPv4 or Host: {_ENTRY}.")
    port = _whole_number(fields["port"])
    if port is None or not 1 <= port <= 65535:
        raise ConfigurationError(
            f"{where} has the Port {_show(fields['port'])}, but needs one from 1 to 65535."
        )
    address = fields.get("ipv4", fields.get("host"))
    try:
        number = _whole_number(address)
        if number is not None:
            host = str(ipaddress.IPv4Address(number))
        else:
            host = parse_name(address.strip() if isinstance(address, str) else "")
    except ValueError:
        host = None
    if host is None or host in ("0.0.0.0", "::"):
        raise ConfigurationError(
            f"{where} has {_show(address)}, which is not a host's address. "
            'Write 10.0.0.2 as 167772162 or as "10.0.0.2".'
        )
    return Endpoint(host, port)


def _whole_number(value: Any) -> int | None:
    if isinstance(value, str) and re.fullmatch("[0-9]{1,10}", value.strip()):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def _entry(endpoint: Endpoint) -> dict[str, int | str]:
    try:
        return {"IPv4": int(ipaddress.IPv4Address(endpoint.host)), "Port": endpoint.port}
    except ValueError:
        return {"Host": endpoint.host, "Port": endpoint.port}


def _show(value: Any) -> str:
    if isinstance(value, list | _JsonObject):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
