"""Horovod's elastic state and callbacks for Keras."""

from typing import Any

from kungfu.collective.arguments import check_count
from kungfu.horovod._elastic import ObjectState, State, run
from kungfu.tensorflow._fit._base import CommittingCallback, StateCallback
from kungfu.tensorflow.elastic import model_fields

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(ObjectState):
    """Keeps a model, its optimizer, and the attributes named here."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not getattr(model, "built", True):
            raise ValueError("The model must be built first. Call model.build(input_shape).")
        own = getattr(model, "optimizer", None)
        if optimizer is None or optimizer is own:
            super().__init__(model=model_fields(model, None)["model"], **kwargs)
            self.optimizer = own
        else:
            super().__init__(**model_fields(model, optimizer), **kwargs)


class CommitStateCallback(CommittingCallback):
    """Commits after every `batches_per_commit` batches, and after each epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = check_count(batches_per_commit, "batches_per_commit")
        self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.commit()


class UpdateBatchStateCallback(StateCallback):
    """Keeps the number of the last batch in `state.batch`, and 0 between epochs."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(StateCallback):
    """Counts completed epochs in `state.epoch`, over all calls of `fit`."""

    _offset: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._offset = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._offset is None:
            # Horovod would count the earlier epochs twice, given `initial_epoch=state.epoch`.
            self._offset = 0 if epoch == self.state.epoch else self.state.epoch
        self.state.epoch = self._offset + epoch + 1
