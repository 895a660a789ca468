"""An elastic `Sampler`'s batches, for `model.fit`.

Keras reads the length once, and ends an epoch early if the data runs out. So the length is first
that of a whole epoch, and from then on that of what is left. Reading ahead moves nothing: the
callback tells the sampler which steps are done.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from kungfu.elastic import Sampler
from kungfu.elastic._data import EpochPlan, plan_of, unchecked_steps
from kungfu.tensorflow._models import has_own_step, synchronized_layers
from kungfu.tensorflow._updates._rule import rules_of
from kungfu.tensorflow._updates._weighting import ShareWeights


class SamplerDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Loads this rank's share of each step, and weighs it."""

    _furthest: int
    _sum_factor: int | None = None  # for a loss that is a sum over the samples
    _target = "samples"  # what a share's weight multiplies

    def __init__(self, sampler: Sampler, load: Callable[[list[int]], Any]) -> None:
        super().__init__()
        if not isinstance(sampler, Sampler):
            raise TypeError(f"expected a kungfu.elastic.Sampler, not {sampler!r}")
        if not callable(load):
            raise TypeError("load must be a function of indices, such as lambda i: (x[i], y[i])")
        self.sampler, self._load = sampler, load
        plan = plan_of(sampler)
        self._follow(replace(plan, starts=range(0, plan.starts.stop, plan.starts.step)))
        self.full_length = len(self)

    def start_epoch(self) -> None:
        self._follow(plan_of(self.sampler))
        if len(self) > self.full_length:
            raise ValueError(
                "The Sampler's data has grown, but fit has fixed the length of an epoch. Change "
                "the data between calls of fit, and call batches() again for each."
            )
        self._steps = unchecked_steps(self.sampler)

    def choose_weighting(self, model: Any) -> bool:
        """Chooses how to weigh each rank's share. Gives whether the step must be traced anew."""
        rules, size = [rule for rule, _ in rules_of(model)], self._plan.size
        reductions = [getattr(loss, "reduction", "") for loss in keras.tree.flatten(model.loss)]
        are_sums = {reduction in ("sum", "none", None) for reduction in reductions}
        if len(are_sums) > 1 and size > 1:
            raise ValueError(
                "Ranks cannot share a step if some of the model's losses are sums and others "
                "means. Give all the same reduction, and scale them with loss_weights."
            )
        is_averaged = any(rule.is_synchronous and rule.op == "avg" for rule in rules)
        self._sum_factor = (size if is_averaged else 1) if True in are_sums else None
        if self._sum_factor:
            self._target = "samples"
        elif not has_own_step(model):
            self._target = "loss"
        else:
            # The gradient of a layer that spans ranks mixes their losses.
            self._target = "gradients" if rules and not synchronized_layers(model) else "samples"
        self._weights = vars(model).get("_kungfu_weights") or ShareWeights(model)
        is_new, self._weights.target = self._weights.target != self._target, self._target
        return is_new

    def start_steps(self, first: int, count: int) -> None:
        # On TensorFlow, Keras 3.12 counts a step before it finds that the data has run out.
        if self.is_used_up and keras.backend.backend() == "tensorflow":
            raise StopIteration
        starts = self._plan.starts[first : first + count]
        self._weights.upcoming = deque(map(self._plan.weight, starts))

    def note_done(self, steps: int) -> None:
        while self._done < min(steps, len(self)):
            next(self._steps)
            self._done += 1

    @property
    def is_used_up(self) -> bool:
        return self._done == len(self)

    def __len__(self) -> int:
        return len(self._plan.starts)

    def __getitem__(self, step: int) -> tuple[Any, Any, Any]:
        if step > self._furthest + 1:
            raise ValueError("The Sampler orders these batches itself. Pass shuffle=False to fit.")
        self._furthest = max(self._furthest, step)
        plan, start = self._plan, self._plan.starts[step]
        # A rank with no share trains on a placeholder, whose weight is zero.
        [indices] = plan.for_loader(start)
        batch = self._load(indices)
        if not isinstance(batch, tuple) or len(batch) not in (2, 3):
            raise TypeError("load must return a tuple: (x, y) or (x, y, sample_weight)")
        if weight := plan.weight(start):
            weight = self._sum_factor or (weight if self._target == "samples" else 1)
        own = batch[2] if len(batch) == 3 else np.ones(len(indices), "float32")
        return batch[0], batch[1], keras.tree.map_structure(lambda w: w * weight, own)

    def _follow(self, plan: EpochPlan) -> None:
        self._plan, self._furthest, self._done = plan, -1, 0
