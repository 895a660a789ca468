"""Sends and receives of state, whose timeouts blame the other rank, as a collective's do."""

from typing import Any

from kungfu import CollectiveTimeoutError, Group, wait_all
from kungfu._core import Handle, core_of, session_of


class Transfers:
    """Some open transfers. They follow a collective, so that no rank is merely late for them."""

    def __init__(self, group: Group, name: str, share_of_timeout: float = 0.8) -> None:
        # A rank that waits for a frozen one must name it before those that wait for it name both.
        timeout = core_of(group).engine.timeout * share_of_timeout
        self._group, self._options = group, dict[str, Any](name=f"kungfu {name}", timeout=timeout)
        self.handles: list[Handle[Any]] = []

    def send(self, x: Any, rank: int) -> None:
        self.handles.append(self._group.send_async(x, rank, **self._options))

    def receive(self, out: Any, rank: int) -> None:
        self.handles.append(self._group.recv_async(rank, out=out, **self._options))

    def send_object(self, x: Any, rank: int) -> None:
        self.handles.append(self._group.send_object_async(x, rank, **self._options))

    def receive_object(self, rank: int) -> None:
        self.handles.append(self._group.recv_object_async(rank, **self._options))

    def wait(self) -> list[Any]:
        try:
            return wait_all(self.handles)
        except CollectiveTimeoutError as error:
            session_of(self._group).report_lost(error.ranks)
            raise
