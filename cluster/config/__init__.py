"""KungFu's cluster config: its format, its server and its client."""

from kungfu.cluster.config._config import MAX_CONFIG_BYTES, ClusterConfig, Endpoint
from kungfu.cluster.config._server import ConfigServer
from kungfu.cluster.config._source import ConfigServerError, ConfigSource, read_config_file

__all__ = [
    "MAX_CONFIG_BYTES",
    "ClusterConfig",
    "ConfigServer",
    "ConfigServerError",
    "ConfigSource",
    "Endpoint",
    "read_config_file",
]
