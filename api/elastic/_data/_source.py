"""The base of `Sampler` and `TaskQueue`, which checks that the script's loop keeps their count.

A step counts as done once it is yielded. To tell whether the script has really trained on it, we
watch for signs of work: data that went through a collective, and steps of torch's optimizers.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from kungfu import Group, MismatchError
from kungfu._core import collective_bytes, join_world, stamp
from kungfu._core.membership import current_worker
from kungfu.collective.arguments import check_count
from kungfu.elastic._data._batches import leaves_of

# For each step: what the script gets, and a function that makes the step count as not done.
Steps = Generator[tuple[Any, Callable[[], None]], None, None]

_sources: weakref.WeakSet["DataSource"] = weakref.WeakSet()
_optimizer_steps = 0


@dataclass
class OpenStep:
    """A step that has been yielded to the script, and what the script has done in it."""

    undo: Callable[[], None]
    work_at_start: int
    thread: int = field(default_factory=threading.get_ident)
    context: ExitStack = field(default_factory=ExitStack)
    was_read: bool = False  # its weight or total
    was_left: bool = False  # by `break`
    was_committed: bool = False
    unread: int = 0  # micro-batches
    is_outside_micro_batch: bool = False  # before their loop, or after it
    work_at_early_commit: int | None = None  # set by a commit that came before any sign of work

    def shows_work(self) -> bool:
        return self.was_read or _work() != self.work_at_start

    def check_all_read(self, action: str) -> None:
        if self.unread:
            raise ValueError(
                f"{action} with {self.unread} of the step's micro-batches unread, which would skip "
                "their samples. Loop over all of them, then step the optimizer, and then commit."
            )

    def note_early_commit(self) -> None:
        """Call after the commit, whose own collectives are no sign of work."""
        self.work_at_start = self.work_at_early_commit = _work()


class DataSource:
    """Gives the ranks the data of an epoch, step by step."""

    def __init__(self, shuffle: bool, seed: int) -> None:
        self.epoch = 0
        self._shuffle, self._seed = bool(shuffle), check_count(seed, "seed", 0)
        self._total, self._weight = 0, 0.0
        self._step: OpenStep | None = None
        self._world: weakref.ref[Group] | None = None  # in which the ranks last agreed
        self._is_saved = False  # whether anyone takes its state_dict
        self._was_read = False  # its weight or total, in any step
        self._steps_show_work: bool | None = None  # all so far
        self._early_commits = 0  # in a row

    @property
    def total(self) -> int:
        self._note_read()
        return self._total

    @property
    def weight(self) -> float:
        self._note_read()
        return self._weight

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_step": None, "_world": None, "_weight": float(self._weight)}

    def _save(self, kind: str, **own: Any) -> dict[str, Any]:
        self._is_saved = True
        order = {"shuffle": self._shuffle, "seed": self._seed, "epoch": self.epoch}
        # Under `kind`, and not a subclass's name, which an earlier run may not have had.
        return stamp(self, **order, **own) | {"kind": kind}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._shuffle, self._seed, self.epoch = state["shuffle"], state["seed"], state["epoch"]

    def _note_read(self) -> None:
        self._was_read = True
        if self._step is not None:
            self._step.was_read = True

    def _restart_epoch(self) -> None:
        raise NotImplementedError

    def _begin_step(self, step: OpenStep, batch: Any) -> Any:
        """Returns what the script gets. `step.context` lasts until the step ends in any way."""
        return batch

    def _checked_steps(self, steps: Steps) -> Iterator[Any]:
        """Yields the batches of `steps`, and watches what the script does with each."""
        if "torch" in sys.modules:
            _count_optimizer_steps()
        _sources.add(self)
        self._end_step()
        worker = current_worker()
        if worker and worker.is_in_run and not self._is_saved and self._is_in_new_world():
            # No commit was inside its loop, so the job went back to before that.
            self._restart_epoch()
        with closing(steps):
            for number, (batch, undo) in enumerate(steps):
                self._step = step = OpenStep(undo, _work())
                try:
                    with step.context:
                        yield self._begin_step(step, batch)
                except GeneratorExit:
                    step.was_left = True
                    # The work is still to come in `batch = next(sampler.steps())`.
                    if number and self._step is step:
                        self._end_step()
                    raise
                was_rolled_back = self._step is not step
                self._end_step()
                if not was_rolled_back:
                    step.check_all_read("The loop goes on to the next step")
                self._check_commit_order(step)

    def _check_commit_order(self, step: OpenStep) -> None:
        """Raises if the script keeps committing before the work of its steps."""
        self._steps_show_work = self._steps_show_work is not False and step.shows_work()
        if not step.was_committed:
            return
        is_early = step.work_at_early_commit not in (None, _work())
        self._early_commits = self._early_commits + 1 if is_early else 0
        # Once could be a log that is written after a step that needed no collective.
        if self._early_commits > 1:
            raise ValueError(
                f"commit() comes before the work of the {type(self).__name__}'s step, which counts "
                "as done once it is yielded. A crash or a resize would skip its data. Commit at "
                "the end of the loop's body."
            )

    def _check_commit(self, step: OpenStep, fields: Callable[[], Any]) -> None:
        name = type(self).__name__
        if step.thread != threading.get_ident():
            raise ValueError(
                f"Another thread reads {name}.steps() ahead, so this commit would count data as "
                "done that is not. Loop over steps() in the thread that trains."
            )
        # A field may be newer than the last snapshot.
        if not (self._is_saved or any(leaf is self for leaf in leaves_of(fields()))):
            raise ValueError(
                f"This commit comes inside the loop of a {name} that is no field of the State, so "
                "a crash, a resize or a restart would repeat or skip data. Make it one, as in "
                f"State(data={name}(...))."
            )

    def _end_step(self) -> None:
        """Closes the open step, and takes it back if the script left before its work."""
        step, self._step = self._step, None
        if step is None:
            return
        step.context.close()
        may_be_unbegun = step.was_left and not step.was_committed
        if step.unread or (may_be_unbegun and self._steps_show_work and not step.shows_work()):
            step.undo()

    # A traceback may keep the loop's generator alive.
    _on_rollback = _on_new_membership = _end_step

    def _is_in_new_world(self) -> bool:
        return self._world is not None and self._world() is not join_world()

    def _check_ranks_agree(self, options: dict[str, Any], place: dict[str, Any]) -> None:
        """Raises on every rank unless all have the same options, order and place."""
        world, name = join_world(), type(self).__name__
        self._world = weakref.ref(world)
        if not world or world.size() == 1:
            return
        order = {"seed": self._seed, "epoch": self.epoch} if self._shuffle else {}
        facts = {**options, "shuffle": self._shuffle, **order, **place}
        first, *others = world.all_gather_object(facts)
        for rank, other in enumerate(others, 1):
            for key, value in first.items():
                if other[key] != value:
                    raise MismatchError(
                        f"The ranks' {name}s differ in their {key}: rank 0 has {value}, rank "
                        f"{rank} has {other[key]}.\nGive every rank's {name} the whole data, in "
                        "the same order and with the same options, and keep it in the State."
                    )


def has_empty_share() -> bool:
    """Whether a script's loop is in a step in which this rank has no data."""
    return any(source._step is not None and not source._weight for source in _sources)


def check_before_commit(fields: Callable[[], Any], is_resumable: bool) -> list[OpenStep]:
    """Raises if going on from a commit of these fields would miscount data.

    Returns the open steps that have shown no work yet, for `note_early_commit`.
    """
    early = []
    for source in list(_sources) if _sources else ():
        if source._step is not None and source._step.was_left:
            source._end_step()
        if (step := source._step) is None:
            continue
        step.check_all_read("commit() comes")
        step.was_committed = True
        if is_resumable:
            source._check_commit(step, fields)
            if not step.shows_work():
                early.append(step)
    return early


def _work() -> int:
    """A number that grows with each sign of work."""
    return _optimizer_steps + collective_bytes()


@cache
def _count_optimizer_steps() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_: Any) -> None:
        global _optimizer_steps
        _optimizer_steps += 1

    register_optimizer_step_post_hook(count)
