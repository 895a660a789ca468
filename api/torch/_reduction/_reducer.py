"""Makes an optimizer's gradients the same on every rank.

The rule: `reduce` combines each `.grad` as it stands at that moment, and a missing one counts as
zero. Hooks only start that work early, so ranks may differ in which hooks fire, and how often.
Everything that must be the same on all ranks is decided from their reports, not from local state:

- A bucket that any rank launched early is launched by all, so that every call finds its match.
- If any rank's gradients have changed since it launched, the bucket is reduced again.
- Buckets hold the parameters that have ever had a dense gradient on any rank. The first step
  makes them, and a step that brings a new parameter makes them anew.
"""

import cmath
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kungfu import Group
from kungfu._core import resolve_group
from kungfu._frameworks._torch_optimizers import check_parameters, parameters_of
from kungfu._frameworks._torch_private import unwatched
from kungfu.torch._calls._tracker import CallTracker, tracker_of
from kungfu.torch._checks import _gradient_changes as changes
from kungfu.torch._checks._checksum import fingerprint
from kungfu.torch._checks._drift import DriftCheck, DriftSummary
from kungfu.torch._reduction import _unbucketed
from kungfu.torch._reduction._bucket import Bucket, ReductionOptions, partition
from kungfu.torch._reduction._report import StepReport, sum_reports
from kungfu.torch._reduction._slot import GradientSlot, gradient_dtype

# A script that never synchronizes must still be told that its ranks drift apart.
_MOST_SKIPPED = 16


class GradientReducer:
    """Combines one optimizer's gradients over the ranks, and runs the checks of each step."""

    def __init__(
        self, label: str, names: dict[Any, str], group: Group | None, options: ReductionOptions
    ) -> None:
        self.label, self.group, self.options = label, group, options
        self.passes_per_step: int | None = None
        # Weak, so that the model does not keep a discarded optimizer at work.
        reducer = weakref.proxy(self)
        self.watches = changes.GradientWatches(lambda parameter: reducer._on_gradient(parameter))
        self.drift = DriftCheck(label, names, only_weights=options.op == "adasum")
        # Parameters whose gradient came from a batch of no rows. If it is zero, this rank lacks it.
        self.placeholders: set[Any] = set()
        self._names = names
        self._tracker: CallTracker | None = None
        self._parameters: list[Any] = []  # in the order in which backward is likely to reach them
        self._description: list[tuple[Any, ...]] = []
        self._layout = 0, 0
        self._is_changed = False
        self._skipped = 0  # steps since the last report
        self._buckets: list[Bucket] = []
        self._slots: dict[int, tuple[Bucket, GradientSlot]] = {}  # by the parameter's id
        # What `reduce` left in each `.grad`, until a step, zero_grad or backward.
        self._results: list[Any] | None = None

    def reduce(
        self, optimizer: Any, *, stepping: bool, again: bool = False, loss: Any = None
    ) -> float | None:
        """Combines the gradients, and returns the combined `loss`. Only `again` does so twice."""
        tracker, self._skipped = self.current_tracker(), 0
        if tracker is None:
            self.watches.end()
            return None
        self._refresh_parameters(optimizer)
        drift = self.drift.summarize(tracker, optimizer)
        with unwatched():
            self._drop_placeholders()
            own = self._report(drift, stepping, again, loss)
        total = sum_reports(tracker, self.label, own)
        divisor = tracker.group.size() if self.options.op == "avg" else 1
        shares = (sum(counts) / divisor for counts in zip(total.dense, total.sparse, strict=True))
        changes.refuse_changes(self.label, total.edited, total.shifted, shares)
        self.drift.check(tracker, optimizer, DriftSummary(*total.drift))
        self.watches.end()
        if total.unreduced or any(total.launched):
            # Outside inference mode, or the buckets could never be written again.
            with torch.inference_mode(False), torch.no_grad():
                self._discard_results()
                self._reduce_dense(tracker, total)
                self._reduce_others(tracker, total)
            self._results = [parameter.grad for parameter in self._parameters]
            for finished in self._sums():
                finished.note(self.label, tracker.group.size())
        return total.loss / divisor if total.losses else None

    def skip(self, optimizer: Any) -> None:
        """Notes a step on the gradients as they are."""
        tracker = self.current_tracker()
        self.watches.end()
        self._skipped += 1
        if tracker and self._skipped % _MOST_SKIPPED == 0 and optimizer.check_replicas:
            self.drift.run(tracker, optimizer)

    def note_step(self, optimizer: Any) -> None:
        self._results = None
        for finished in self._sums():
            finished.note_step()
        if not self._skipped:
            self.drift.check_first_step(self._tracker, optimizer)

    def note_any_overflow(self) -> None:
        """Forgets results that are not finite, since GradScaler will skip their step."""
        sums = [grad.detach().sum() for grad in self._results or () if grad is not None]
        if not all(cmath.isfinite(total.item()) for total in sums):
            self.watches.note_overflow()
            self._discard_results()

    def note_zero_grad(self) -> None:
        self._forget_gradients()
        self.placeholders.clear()
        for bucket in self._buckets:
            bucket.forget()
            if self.passes_per_step:
                bucket.reset_passes()

    def report_after_joining(self) -> Any:
        """A joined rank's first report, which marks the buckets that it sent early as stale."""
        launched = [float(bucket.handle is not None) for bucket in self._buckets]
        if not any(launched):
            return None
        none = [0.0] * len(self._parameters)
        return StepReport(none, none, none, launched, stale=launched).pack()

    def finish_early_calls(self) -> None:
        """Waits for the buckets sent during backward. Every rank must have matched them."""
        self._skipped = 0
        for bucket in self._buckets:
            bucket.discard()
            bucket.reset_passes()

    def reset(self) -> None:
        """Returns to the state of a new optimizer. All ranks must do so between the same steps."""
        self.drift.has_just_started = False
        self._forget_gradients()
        self._drop_buckets()

    def current_tracker(self) -> CallTracker | None:
        """None while this rank steps by itself: outside the group, or alone in it."""
        group = resolve_group(self.group)
        tracker = tracker_of(group) if group and group.size() > 1 else None
        if tracker is not self._tracker:
            self._drop_buckets()
            self._tracker, self._skipped = tracker, 0
        return tracker

    def _forget_gradients(self) -> None:
        self._results = None
        self.watches.end()
        for finished in self._sums():
            finished.forget()

    def _drop_buckets(self) -> None:
        with unwatched():
            for _, slot in self._slots.values():
                slot.take_back_memory()
        self._buckets, self._slots, self._results = [], {}, None

    def _refresh_parameters(self, optimizer: Any) -> None:
        parameters = parameters_of(optimizer)
        description = [(id(p), p.dtype, p.shape, p.stride(), p.device) for p in parameters]
        if description == self._description:
            return
        check_parameters(optimizer)
        self.watches.watch_all(parameters)
        self._description, self._is_changed, self._results = description, True, None
        self._parameters = list(dict.fromkeys(self.drift.ordered_parameters(optimizer)))[::-1]
        facts = [
            (self._names.get(p), gradient_dtype(p), p.shape, _memory_order(p))
            for p in self._parameters
        ]
        options = self.options._replace(compressor=self.options.compressor is not None)
        self._layout = fingerprint((options, facts))

    def _drop_placeholders(self) -> None:
        while self.placeholders:
            grad = (parameter := self.placeholders.pop()).grad
            if grad is not None and not changes.has_nonzero(grad):
                parameter.grad = None

    def _report(self, drift: DriftSummary, stepping: bool, again: bool, loss: Any) -> StepReport:
        grads = [parameter.grad for parameter in self._parameters]
        is_reduced = self._results is not None and all(map(operator.is_, grads, self._results))
        is_reduced = is_reduced and all(finished.is_complete for finished in self._sums())
        sparse = [grad is not None and grad.is_sparse for grad in grads]
        dimensions = [g.sparse_dim() if flag else 0 for g, flag in zip(grads, sparse, strict=True)]
        edited, shifted = self.watches.report(is_mean=self.options.op == "avg")
        return StepReport(
            dense=[grad is not None and not grad.is_sparse for grad in grads],
            sparse=sparse,
            sparse_dimensions=dimensions,
            launched=[bucket.handle is not None for bucket in self._buckets],
            stale=[b.handle is not None and not b.is_current() for b in self._buckets],
            drift=drift,
            layout=self._layout,
            ranks=1,
            stepping=stepping,
            unreduced=again or not is_reduced,
            changed=self._is_changed,
            losses=loss is not None,
            loss=0 if loss is None else loss,
            edited=edited,
            shifted=shifted,
        )

    def _reduce_dense(self, tracker: CallTracker, total: StepReport) -> None:
        options, wanted = self.options, set()
        counts = zip(self._parameters, total.dense, total.sparse, strict=True)
        for parameter, dense, sparse in counts:
            if not options.compressor and (dense or (sparse and options.sparse_as_dense)):
                wanted.add(id(parameter))
        is_outdated = bool(total.changed) or not wanted <= self._slots.keys()
        for bucket, launched in zip(self._buckets, total.launched, strict=True):
            if launched and bucket.handle is None:
                bucket.launch()
        for bucket, stale in zip(self._buckets, total.stale, strict=True):
            if stale or is_outdated:
                bucket.discard()
        if is_outdated:
            self._make_buckets(tracker, wanted | self._slots.keys())
        for bucket in self._buckets:
            if bucket.handle is None and any(id(s.parameter) in wanted for s in bucket.slots):
                bucket.launch()
        for bucket in self._buckets:
            bucket.finish()
            members = [slot for slot in bucket.slots if id(slot.parameter) in wanted]
            if members and options.compression == torch.float16 and not bucket.is_finite():
                # Too large for fp16, unless they are infinite anyway.
                for parameter in (slot.parameter for slot in members):
                    parameter.grad = _unbucketed.reduce_uncompressed(tracker, parameter, options.op)
            else:
                bucket.deliver(members)
            bucket.reset_passes()
        if options.is_int8 and not all(bucket.is_finite() for bucket in self._buckets):
            # GradScaler skips this step, whose error may be as large as a later gradient.
            for bucket in self._buckets:
                if bucket.feedback:
                    bucket.feedback.clear()

    def _reduce_others(self, tracker: CallTracker, total: StepReport) -> None:
        """Reduces the sparse gradients, and all of them if the user has a compressor."""
        op, compressor = self.options.op, self.options.compressor
        waiting: list[tuple[Any, Callable[[], Any]]] = []
        densified = []
        for index, parameter in enumerate(self._parameters):
            dense, sparse = total.dense[index], total.sparse[index]
            if not (dense or sparse) or (dense and not compressor):
                continue
            name = f"{self.label}/{index} {self._names.get(parameter, '')}"[:200]
            dimensions = int(total.sparse_dimensions[index] // (sparse or 1))
            if not (dense or self.options.sparse_as_dense):
                own = _unbucketed.sparse_gradient(parameter, dimensions)
                waiting.append((parameter, _unbucketed.start_sparse_sum(tracker, own, name, op)))
                continue
            if compressor:
                finish = _unbucketed.start_compressed(tracker, parameter, name, self.options)
                waiting.append((parameter, finish))
            if not dense:
                densified.append((parameter, dimensions))
        for parameter, finish in waiting:
            parameter.grad = finish()
        for parameter, dimensions in densified:
            parameter.grad = parameter.grad.to_sparse(dimensions)

    def _make_buckets(self, tracker: CallTracker, ids: set[int]) -> None:
        options, members = self.options, [p for p in self._parameters if id(p) in ids]
        self._drop_buckets()
        self._is_changed = False
        for index, run in enumerate(partition(members, options)):
            bucket = Bucket(tracker, f"{self.label}/bucket {index}", run, options)
            self._buckets.append(bucket)
            self._slots |= {id(slot.parameter): (bucket, slot) for slot in bucket.slots}

    def _discard_results(self) -> None:
        self._results = None
        for finished in self._sums():
            finished.take_share(self.label)

    def _sums(self) -> list[changes.FinishedSum]:
        return [watch.sum for watch in self.watches] if self.options.op == "sum" else []

    def _on_gradient(self, parameter: Any) -> None:
        self._results = None
        if place := self._slots.get(id(parameter)):
            bucket, slot = place
            bucket.note_pass(slot, self.passes_per_step)


def _memory_order(parameter: Any) -> list[int]:
    axes = [axis for axis, length in enumerate(parameter.shape) if length > 1]
    return sorted(axes, key=torch.empty_like(parameter, device="meta").stride)
