"""Shows progress on stderr. It is drawn between measurements, so no thread runs beside them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")


class ProgressBar:
    """A bar on a terminal, and elsewhere one line for each item of the work."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("", total=None)
        self._prefix: str | None = ""  # of the next line, if one is due

    def displayed(self, *, is_wanted: bool) -> AbstractContextManager[object]:
        self._console.quiet = not is_wanted
        return self._bar if self._console.is_interactive else nullcontext()

    def track(self, items: Sequence[T]) -> Iterator[T]:
        for done, item in enumerate(items):
            self._bar.update(self._task, completed=done, total=len(items))
            self._prefix = f"[{done + 1}/{len(items)}] "
            yield item

    def show(self, item: str, step: str = "") -> None:
        if self._console.is_interactive:
            self._bar.update(self._task, description=f"{item}  {step}", refresh=True)
        elif self._prefix is not None:
            self._console.print(self._prefix + item)
        self._prefix = None
