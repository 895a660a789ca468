"""KungFu's cluster config: its format, its server and its client."""

from kungfu.cluster.config._config import MAX_CONFIG_BYTES as MAX_CONFIG_BYTES
from kungfu.cluster.config._config import ClusterConfig as ClusterConfig
from kungfu.cluster.config._config import Endpoint as Endpoint
from kungfu.cluster.config._server import ConfigServer as ConfigServer
from kungfu.cluster.config._source import ConfigServerError as ConfigServerError
from kungfu.cluster.config._source import ConfigSource as ConfigSource
from kungfu.cluster.config._source import read_config_file as read_config_file
