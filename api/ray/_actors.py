"""A job's actors, one to each bundle of its placement group. Knows nothing of membership."""

import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import kungfu
from kungfu.cluster.environment import Job
from kungfu.native import KungFuError

FunctionCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_KILL_TIMEOUT = 10.0


class KungFuWorker:
    """The actor's class, whose name Ray shows in front of its output."""

    def __init__(self, job: Job, environ: dict[str, str]) -> None:
        # Before the function arrives, since unpickling it imports the user's modules.
        job = dataclasses.replace(job, host=ray.util.get_node_ip_address())
        os.environ.update(job.to_environ() | environ)

    def work(self, call: FunctionCall) -> Any:
        function, args, kwargs = call
        try:
            result = function(*args, **kwargs)
        except SystemExit as exit:  # Ray would take it for the loss of the actor.
            if exit.code not in (None, 0):
                raise KungFuError(f"The function called sys.exit({exit.code!r}).") from exit
            result = None
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
        kungfu.shutdown()
        return result


class Actors:
    """Reserves `size` bundles of resources, and runs `call` in an actor on any of them."""

    def __init__(
        self, call: FunctionCall, size: int, bundle: dict[str, float], placement: str
    ) -> None:
        self._call = ray.put(call)
        self._bundle = {name: amount for name, amount in bundle.items() if amount}
        self._class = ray.remote(KungFuWorker)
        self._running: dict[int, tuple[Any, Any]] = {}
        self._size = size
        self._group = ray.util.placement_group([self._bundle] * size, strategy=placement)

    def wait_for_room(self, timeout: float) -> None:
        # Not `group.wait()`, which Ctrl-C cannot interrupt.
        if not ray.wait([self._group.ready()], timeout=timeout)[0]:
            free = ray.available_resources()
            raise KungFuError(
                f"Ray found no room for {self._size} x {self._bundle} within {timeout:g} s. "
                f"It has { ({name: free.get(name, 0) for name in self._bundle}) } free. "
                "Ask for less, add nodes, or raise start_timeout."
            )

    def nodes(self) -> list[str]:
        """The node of each bundle. Ray moves the bundles of a node that is lost."""
        placed = placement_group_table(self._group)["bundles_to_node_id"]
        return [placed[index] for index in range(self._size)]

    def start(self, worker: int, bundle: int, job: Job, environ: dict[str, str]) -> None:
        resources = dict(self._bundle)
        actor = self._class.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
        ).remote(job, environ)
        self._running[worker] = actor, actor.work.remote(self._call)

    def __contains__(self, worker: int) -> bool:
        return worker in self._running

    def kill(self, worker: int) -> None:
        ray.kill(self._running[worker][0])

    def next_end(self, timeout: float) -> tuple[int, Any, BaseException | None] | None:
        """A worker that has ended, with its result or its error. Its bundle is then free."""
        workers = {pending: worker for worker, (_, pending) in self._running.items()}
        for pending in ray.wait(list(workers), timeout=timeout)[0]:
            worker = workers[pending]
            try:
                return worker, ray.get(pending), None
            except ray.exceptions.RayError as error:
                return worker, None, error
            finally:
                self.kill(worker)
                del self._running[worker]
        return None

    def close(self) -> None:
        for worker in self._running:
            self.kill(worker)
        if pending := [each for _, each in self._running.values()]:
            ray.wait(pending, num_returns=len(pending), timeout=_KILL_TIMEOUT, fetch_local=False)
        self._running.clear()
        ray.util.remove_placement_group(self._group)
