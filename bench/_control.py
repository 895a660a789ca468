"""The control connection between kungfu-bench and one rank: a line of JSON for each message."""

import json
import socket
from typing import Any

ControlMessage = dict[str, Any]

# Holds a JSON list: the token that admits a rank, then a path, or a host and a port.
CONTROL_VARIABLE = "KUNGFU_BENCH_CONTROL"
_LONGEST_LINE = 16 << 20


class ControlChannel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lines = connection.makefile("rb")

    def send(self, message: ControlMessage) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> ControlMessage | None:
        """Sleeps in the kernel until a message comes. None means that the other side has gone."""
        try:
            line = self._lines.readline(_LONGEST_LINE)
        except ConnectionError:
            return None
        message: ControlMessage | None = json.loads(line) if line.endswith(b"\n") else None
        return message

    def close(self) -> None:
        self._lines.close()
        self.connection.close()
