"""A caller's request for a lane, while the router works on it. Free of I/O."""

from collections.abc import Callable


class RouterCall:
    done = False
    error: BaseException | None = None
    wake: Callable[[], None] | None = None

    def retract(self) -> None:
        """Gives back whatever the call had claimed."""
        raise NotImplementedError

    def progress(self) -> str:
        """How far the call got, for the message of a timeout."""
        return ""

    def finish(self, error: BaseException | None = None) -> None:
        self.done, self.error = True, error
        if self.wake is not None:
            self.wake()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.retract()
            self.finish(error)
