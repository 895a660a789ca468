"""What is known of one worker from its journal."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from kungfu.native.formatting import describe_call, describe_last_calls
from kungfu.native.journal_file import SHORT_RING, JournalEntry


class RankStatus:
    """A worker's state and last calls, as of the last read of its journal."""

    def __init__(self) -> None:
        self._look: Mapping[str, Any] = {"header": {}, "groups": [], "is_stopped": False}
        self._ended: deque[JournalEntry] = deque(maxlen=SHORT_RING)

    def update(self, look: Mapping[str, Any]) -> None:
        """Takes what `JournalFile.read_updates` gave."""
        self._look = {**look, "entries": None}
        self._ended.extend(JournalEntry(*entry) for entry in look["entries"][-SHORT_RING:])

    @property
    def header(self) -> Mapping[str, Any]:
        return dict(self._look["header"])

    @property
    def open_calls(self) -> list[JournalEntry]:
        """The oldest open call of each group, oldest first."""
        return sorted(JournalEntry(*group[-1]) for group in self._look["groups"] if group[-1])

    @property
    def may_be_waiting(self) -> bool:
        """Whether it may be in a call, or fresh from one that failed."""
        if self.header.get("state") != "joined" or self.open_calls:
            return True
        return bool(self._ended) and self._ended[-1].state in ("failed", "unfinished")

    def last_calls(self) -> str:
        entries = [*self._ended, *self.open_calls]
        return describe_last_calls(entries, self._look["now_ns"]) if entries else ""

    def status(self) -> dict[str, Any]:
        """The fields that `kungfu-ctl status` takes from the journal."""
        header, groups = self.header, self._look["groups"]
        if not header:
            return {"state": "starting"}
        state, call, since = header.get("state", "joining"), None, header.get("since_ns", 0)
        if open_calls := self.open_calls:
            state, call, since = "in a call", describe_call(open_calls[0]), open_calls[0].begun_ns
        elif state == "joined":
            state = "between calls"
            if self._ended:
                call, since = describe_call(self._ended[-1]), max(since, self._ended[-1].ended_ns)
        return {
            **{key: header.get(key) for key in ("rank", "size", "pid", "version", "metrics")},
            **{key: header.get(key, 0) for key in ("resumes", "bad_records")},
            "state": state,
            "is_stopped": self._look["is_stopped"],
            "is_partial": header.get("is_full", False),
            "call": call,
            "seconds": round(max(self._look["now_ns"] - since, 0) / 1e9, 3),
            "open_calls": sum(count for _, _, _, count, _ in groups),
            "groups": {
                name: {"begun": begun, "open": count}
                for name, is_collective, begun, count, _ in groups
                if is_collective
            },
        }
