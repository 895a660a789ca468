"""The flags of elastic jobs, with their help."""

import re

from kungfu.cli.flags._parser import Flag, boolean, some_text, whole_number
from kungfu.cluster.environment import parse_duration

_count = whole_number(1, 65535)
_port_or_none = whole_number(0, 65535)


def _at_least(seconds: float, text: str) -> float:
    if (duration := parse_duration(text)) < seconds:
        raise ValueError(f"expected at least {seconds:g}s")
    return duration


def _cooldown(text: str) -> tuple[float, float]:
    pauses = [parse_duration(word) for word in text.replace(",", " ").split()]
    if len(pauses) != 2 or pauses[0] > pauses[1]:
        raise ValueError("expected the first pause and then the longest, such as 10s 5m")
    return pauses[0], pauses[1]


def _mode(text: str) -> str:
    if text not in ("", "reload"):
        raise ValueError("expected reload, or an empty value")
    return text


def _version(text: str) -> int:
    return -1 if re.fullmatch("-[1-9][0-9]*", text) else whole_number(0, 2**30)(text)


def _config_url(text: str) -> str | None:
    from kungfu.cluster.config import ConfigSource

    return ConfigSource(text).url if text else None


# fmt: off
ELASTIC = [
    Flag("min-np min-num-proc", "min_size", "N", _count,
         "Go on while N workers are left, and below that wait for more (default 1, or -np with "
         "-host-discovery-script)."),
    Flag("max-np max-num-proc", "max_size", "N", _count,
         "Never have more than N workers (default: as many as there are slots)."),
    Flag("host-discovery-script", "discovery_script", "COMMAND", some_text,
         "Run a worker in each slot of the hosts that COMMAND prints, one HOST:SLOTS to a line, "
         "and follow its changes."),
    Flag("discovery-interval", "discovery_interval", "DURATION", lambda t: _at_least(0.05, t),
         "The pause between runs of that script (default 1s)."),
    Flag("slots-per-host slots", "slots_per_host", "N", _count,
         "The slots of a discovered host that gives none (default 1), or without -H those of "
         "this machine."),
    Flag("replace", "replace", "", boolean,
         "Start a new worker for each one that is lost. It is on with -host-discovery-script."),
    Flag("max-restarts", "max_restarts", "N", whole_number(0, 2**31),
         "Start over with new workers, up to N times, when every worker that holds the state is "
         "lost (default 0)."),
    Flag("blacklist-cooldown-range", "cooldown", "FIRST LONGEST", _cooldown,
         "From its third failure on, a host gets no new workers for a pause that doubles each "
         "time (default 10s 5m). 0 0 turns that off."),
    Flag("elastic-timeout", "elastic_timeout", "DURATION", parse_duration,
         "How long the job may wait below -min-np, and a new worker may take to get ready "
         "(default -start-timeout)."),
    Flag("leave-timeout", "leave_timeout", "DURATION", parse_duration,
         "After SIGTERM, stop the workers that have not left by then (default 1m)."),
    Flag("heartbeat-timeout", "heartbeat_timeout", "DURATION", lambda t: _at_least(1, t),
         "Go on without a launcher that is silent for this long (default 10s)."),
]

KUNGFU_ELASTIC = [
    Flag("w", "watch", "", boolean,
         "An elastic job in KungFu's manner: workers take the ports from 10000 up, and a "
         "launcher that joins adds no worker by itself."),
    Flag("k", "keep", "", boolean,
         "With -w, stay until the job ends, even with no worker left on this host."),
    Flag("config-server", "config_url", "URL", _config_url,
         "Run the workers that the config at URL lists, as in -config-server "
         "http://node1:9100/config or file:///shared/cluster.json."),
    Flag("builtin-config-port", "config_port", "PORT", _port_or_none,
         "Serve such a config at this port, under /config, and follow it."),
    Flag("init-version", "init_version", "N", _version,
         "The number of the first membership (default 0). With -1, start no worker until asked."),
    Flag("elastic-mode", "elastic_mode", "MODE", _mode,
         "With reload, a planned change ends every worker and starts new ones, which get "
         "KUNGFU_INIT_PROGRESS."),
    Flag("debug-port", "debug_port", "PORT", _port_or_none,
         "Serve the job's memberships so far at this port of loopback, as JSON."),
]
# fmt: on
