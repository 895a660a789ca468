"""Blocking calls on daemon threads. An executor's threads would hold up the process's exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

__all__ = ["complete", "complete_on_thread"]

T = TypeVar("T")


def complete(future: Future[T], action: Callable[[], T]) -> None:
    try:
        future.set_result(action())
    except Exception as error:
        future.set_exception(error)


def complete_on_thread(future: Future[T], action: Callable[[], T], name: str) -> None:
    threading.Thread(target=complete, args=(future, action), name=name, daemon=True).start()
