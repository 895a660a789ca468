"""KungFu's loop for scripts that keep their own state, and count their progress through resizes."""

from kungfu import python as _python

__all__ = ["ElasticContext", "ElasticState"]


class ElasticState:
    """Counts progress up to `max_progress`, and resizes the job between steps."""

    def __init__(self, max_progress: int | None = None, full_reload: bool = False) -> None:
        self._max_progress, self._full_reload = max_progress, full_reload
        self._progress = _python.init_progress()
        self._is_synced = False
        self._stop_reason: str | None = None
        self._stop_if_finished()

    def begin(self) -> bool:
        """True at first and after each change: the script then takes its state from rank 0."""
        if self._is_synced:
            return False
        self._progress = _python.all_reduce_int_max(self._progress)
        self._is_synced = True
        return True

    def end(self, delta_progress: int = 1) -> None:
        """Counts a step, and unless it was the last, makes any change that is due."""
        self._progress += delta_progress
        if self._stop_if_finished():
            return
        if self._full_reload:
            changed, detached = _python.change_cluster(self._progress)
        else:
            changed, detached = _python.resize()
        if detached:
            self._stop_reason = "reload" if self._full_reload else "detached"
        elif changed:
            self._is_synced = False

    def stopped(self) -> bool:
        return self._stop_reason is not None

    def stop_reason(self) -> str | None:
        """None, "finished", "detached" or "reload"."""
        return self._stop_reason

    def _stop_if_finished(self) -> bool:
        if self._max_progress is not None and self._progress >= self._max_progress:
            self._stop_reason = "finished"
        return self._stop_reason == "finished"


class ElasticContext:
    """`with ElasticContext(state) as must_sync:` is one step. One that raises does not count."""

    def __init__(self, elastic_state: ElasticState, delta_progress: int = 1) -> None:
        self._state, self._delta_progress = elastic_state, delta_progress

    def __enter__(self) -> bool:
        return self._state.begin()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._state.end(self._delta_progress)
