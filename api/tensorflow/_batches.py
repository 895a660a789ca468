"""An elastic `Sampler`'s batches, for `model.fit`.

Keras reads the length once, and ends an epoch early if the data runs out. So the length is first
that of a whole epoch, and from then on that of what is left. Reading ahead moves nothing: the
callback tells the sampler which steps are done.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kungfu.elastic import Sampler
from kungfu.elastic._sampler import _share


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    _furthest: int

    def __init__(self, sampler: Sampler, load: Callable[[list[int]], Any]) -> None:
        super().__init__()
        if not isinstance(sampler, Sampler):
            raise TypeError(f"expected a kungfu.elastic.Sampler, not {sampler!r}")
        if not callable(load):
            raise TypeError("load must be a function of indices, such as lambda i: (x[i], y[i])")
        self.sampler, self._load = sampler, load
        plan = sampler._plan()
        self._follow(plan._replace(starts=range(0, plan.starts.stop, plan.starts.step)))
        self.full_length = len(self)

    def start_epoch(self) -> None:
        self._follow(self.sampler._plan())
        self._steps = self.sampler._steps()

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
        share = _share(plan, self._order, start)
        # A rank with no share trains on a stand-in, whose weight is zero.
        indices = share or [int(self._order[start])]
        batch = self._load(indices)
        if not isinstance(batch, tuple) or len(batch) not in (2, 3):
            raise TypeError("load must return a tuple: (x, y) or (x, y, sample_weight)")
        # The mean of the ranks' losses is then the mean over all of the step's samples.
        weight = len(share) * plan.size / min(plan.starts.step, self.sampler._length - start)
        own = batch[2] if len(batch) == 3 else np.ones(len(indices), "float32")
        return batch[0], batch[1], keras.tree.map_structure(lambda w: w * weight, own)

    def _follow(self, plan: Any) -> None:
        self._plan, self._order = plan, self.sampler._order(plan)
        self._furthest, self._done = -1, 0
