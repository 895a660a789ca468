"""A caller's request while the router works on it. Free of I/O."""

from collections.abc import Callable


class RouterCall:
    done = False
    error: BaseException | None = None
    wake: Callable[[], None] | None = None

    def retract(self) -> None:
        """Lets go of the caller's buffer, and gives back whatever the call had claimed."""
        raise NotImplementedError

    def progress(self) -> tuple[str, OSError | None]:
        """How far the call got, and why its dial last failed, for the error of a timeout."""
        return "", None

    def finish(self, error: BaseException | None = None) -> None:
        self.done, self.error = True, error
        if self.wake is not None:
            self.wake()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.retract()
            self.finish(error)
