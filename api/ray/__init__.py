"""Runs a function as a job on Ray's actors. docs/guide/clusters.md."""

import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any, TypeVar

if find_spec("ray") is None:
    raise ModuleNotFoundError(
        "kungfu.ray needs Ray. Run: pip install 'kungfu-collective[ray]'", name="ray"
    )

from kungfu.cluster.environment import Settings
from kungfu.cluster.membership import MAX_ELASTIC_WORKERS, JobPolicy
from kungfu.ray._actors import Actors
from kungfu.ray._driver import RayDriver, WorkerError, check_connection, serve_store

__all__ = ["WorkerError", "run"]

T = TypeVar("T")


def run(
    function: Callable[..., T],
    num_workers: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    cpus_per_worker: float = 1,
    gpus_per_worker: float = 0,
    resources_per_worker: Mapping[str, float] | None = None,
    placement: str = "PACK",
    env: Mapping[str, str] | None = None,
    min_workers: int = 1,
    max_replacements: int = 10,
    start_timeout: float | None = None,
    timeout: float | None = None,
) -> list[T]:
    """Calls `function(*args, **kwargs)` on each worker, and returns the results in rank order.

    An actor that is lost inside `kf.elastic.run` is replaced. Any other failure stops the job and
    raises `WorkerError`. Either way, no actor or placement group is left.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}.")
    if not 1 <= operator.index(min_workers) <= operator.index(num_workers) <= MAX_ELASTIC_WORKERS:
        raise ValueError(
            f"num_workers is {num_workers} and min_workers is {min_workers}, but they need "
            f"1 <= min_workers <= num_workers <= {MAX_ELASTIC_WORKERS}."
        )
    if operator.index(max_replacements) < 0:
        raise ValueError(f"max_replacements is {max_replacements}, but must be 0 or more.")
    for name, seconds in [("start_timeout", start_timeout), ("timeout", timeout)]:
        if seconds is not None and not seconds > 0:
            raise ValueError(f"{name} is {seconds!r}, but must be above zero, or None.")
    if not all(isinstance(text, str) for pair in (env or {}).items() for text in pair):
        raise TypeError("The names and values in env must be strings.")
    bundle = {"CPU": cpus_per_worker, "GPU": gpus_per_worker, **(resources_per_worker or {})}
    if not all(amount >= 0 for amount in bundle.values()) or not any(bundle.values()):
        raise ValueError(f"A worker asks for {bundle}, but needs some resource, and none below 0.")
    settings = Settings.from_environ({**os.environ, **(env or {})})
    start_timeout = start_timeout or settings.join_timeout
    policy = JobPolicy(min_workers, num_workers, replace=True, join_timeout=start_timeout)
    call = function, tuple(args), dict(kwargs or {})
    check_connection()
    with (
        serve_store(start_timeout) as (job, records),
        closing(Actors(call, num_workers, bundle, placement)) as actors,
    ):
        actors.wait_for_room(start_timeout)
        driver = RayDriver(job, records, policy, actors, dict(env or {}))
        return driver.run(timeout or math.inf, max_replacements)
