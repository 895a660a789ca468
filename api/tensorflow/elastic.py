"""Elastic training with Keras: a `State` for its objects, and a callback that commits it."""

from collections.abc import Callable
from typing import Any

import kungfu.elastic
from kungfu.algorithms import SynchronousSGD
from kungfu.collective.arguments import check_count
from kungfu.elastic import PerRank, Sampler
from kungfu.tensorflow._fit._base import CommittingCallback
from kungfu.tensorflow._fit._coordination import hook_keras
from kungfu.tensorflow._fit._dataset import SamplerDataset
from kungfu.tensorflow._updates._rule import rule_of

__all__ = ["ElasticCallback", "State"]

hook_keras()


class State(kungfu.elastic.State):
    """A State with a model and its compiled optimizer. `optimizer` is for a loop of your own."""

    def __init__(self, model: Any = None, optimizer: Any = None, **fields: Any) -> None:
        super().__init__(**model_fields(model, optimizer), **fields)


def model_fields(model: Any, optimizer: Any) -> dict[str, Any]:
    """The two as a State's fields, which are per-rank if the algorithm lets ranks differ."""
    if getattr(model, "built", False) and not getattr(optimizer, "built", True):
        optimizer.build(model.trainable_variables)
    rule = rule_of(getattr(model, "optimizer", None) if optimizer is None else optimizer)
    is_shared = rule is None or isinstance(rule.algorithm, SynchronousSGD | None)
    fields = {"model": model, "optimizer": optimizer}
    return {name: x if is_shared else PerRank(x, inherit=True) for name, x in fields.items()}


class ElasticCallback(CommittingCallback):
    """Commits `state` after every `every` steps, and after each epoch.

    With `batches`, training resumes at the very sample. Without, it counts epochs in `state.epoch`,
    and one that is interrupted starts again.
    """

    def __init__(self, state: kungfu.elastic.State, every: int = 1) -> None:
        super().__init__(state)
        if not isinstance(state, kungfu.elastic.State):
            raise TypeError(f"expected a State, not {state!r}")
        self._every = check_count(every, "every")
        self._batches: SamplerDataset | None = None
        self._committed_at = 0

    def batches(self, sampler: Sampler, load: Callable[[list[int]], Any]) -> Any:
        """The data for one call of `fit`. `load(indices)` gives (x, y) or (x, y, sample_weight)."""
        self._batches = SamplerDataset(sampler, load)
        if not any(field is sampler for field in self.state._fields().values()):
            raise ValueError("The Sampler must be a field of the State: State(sampler=sampler).")
        return self._batches

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if self._batches is None:
            if not hasattr(self.state, "epoch"):
                raise ValueError(
                    "ElasticCallback has nowhere to keep its place. Train on its batches(), or "
                    "give the State a field epoch=0."
                )
        elif self.params["steps"] != self._batches.full_length:
            raise ValueError("Pass fit the result of batches(), and no steps_per_epoch.")
        elif self._batches.choose_weighting(self.model):
            self.retrace_step()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        batches, self._committed_at = self._batches, 0
        owner, name = (self.state, "state") if batches is None else (batches.sampler, "sampler")
        if epoch != owner.epoch:
            raise ValueError(
                f"fit is in epoch {epoch}, but the {name} is in epoch {owner.epoch}. "
                f"Pass initial_epoch={name}.epoch."
            )
        if batches is not None:
            batches.start_epoch()
            # All callbacks share these.
            self.params["resumed_at_step"] = batches.full_length - len(batches)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._batches is not None:
            self._batches.start_steps(batch, self.steps_per_execution)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._batches is not None:
            self._batches.note_done(batch + 1)
            # Keras cannot resume an epoch that has no step left.
            if self._batches.is_used_up:
                return
        if batch + 1 - self._committed_at >= self._every:
            self._committed_at = batch + 1
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._batches is None or self._batches.is_used_up:
            if self._batches is not None:
                self._batches.sampler.set_epoch(epoch + 1)
            if hasattr(self.state, "epoch"):
                self.state.epoch = epoch + 1
        self.commit()
