"""Makes an optimizer's gradients the same on every rank.

The rule: `reduce` combines each `.grad` as it stands at that moment, and a missing one counts as
zero. Hooks only start that work early, so ranks may differ in which hooks fire, and how often.
Everything that must be the same on all ranks is decided from the vote, never from local state:

- A bucket that any rank launched early is launched by all, so that every call finds its match.
- If any rank's gradients have changed since it launched, the bucket is reduced again.
- Buckets hold the parameters that have ever had a dense gradient on any rank. The first step
  makes them, and a step that brings a new parameter makes them anew.
"""

import cmath
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kungfu import Group
from kungfu._core import current_world, session_of
from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu.torch._calls._tracker import Ledger, ledger_of
from kungfu.torch._checks._checksum import fingerprint
from kungfu.torch._checks._drift import DriftCheck, Sample
from kungfu.torch._checks._finished_sums import FinishedSum
from kungfu.torch._checks._gradient_changes import GradientWatches, add_hooks, check_reports
from kungfu.torch._checks._watched_tensors import undisturbed
from kungfu.torch._reduction._bucket import Bucket, partition, wire_dtype
from kungfu.torch._reduction._report import Vote, hold
from kungfu.torch._reduction._slot import Slot, gradient_dtype
from kungfu.torch._reduction._unbucketed import (
    reduce_exactly,
    sparse_gradient,
    start_compressed,
    start_sparse_sum,
)

# A script that never synchronizes must still be told that its ranks drift apart.
_MOST_SKIPPED = 16


class Options(NamedTuple):
    op: str
    compression: Any  # a dtype, or None
    compressor: Any  # an object with compress and decompress, or None
    predivide: float
    sparse_as_dense: bool
    bucket_bytes: int


class Reducer:
    def __init__(
        self, label: str, names: dict[Any, str], group: Group | None, options: Options
    ) -> None:
        self.label, self.group, self.options = label, group, options
        self.passes_per_step: int | None = None
        self.watches, self.drift = GradientWatches(), DriftCheck(label, names)
        # Parameters whose gradient came from a batch of no rows. If it is zero, this rank lacks it.
        self.placeholders: set[Any] = set()
        self._names = names
        self._ledger: Ledger | None = None
        self._parameters: list[Any] = []  # in the order in which backward is likely to reach them
        self._description: list[tuple[Any, ...]] = []
        self._layout = 0, 0
        self._is_changed = False
        self._skipped = 0  # steps since the last vote
        self._buckets: list[Bucket] = []
        self._slots: dict[int, tuple[Bucket, Slot]] = {}  # by the parameter's id, as are the hooks
        self._hooks: dict[int, list[Any]] = {}
        # What `reduce` left in each `.grad`, until a step, zero_grad or backward.
        self._results: list[Any] | None = None
        weakref.finalize(self, _remove_hooks, self._hooks)

    def reduce(
        self, optimizer: Any, *, stepping: bool, again: bool = False, loss: Any = None
    ) -> float | None:
        """Returns the ranks' combined `loss`. Only `again` repeats a finished reduction."""
        ledger, self._skipped = self._follow_group(), 0
        if ledger.group.size() == 1:
            self.watches.end()
            return None
        self._survey(optimizer)
        sample = self.drift.sample(ledger, optimizer)
        with undisturbed():
            self._drop_placeholders()
            own = self._vote(sample, stepping, again, loss)
        tally = hold(ledger, self.label, own)
        divisor = ledger.group.size() if self.options.op == "avg" else 1
        shares = (sum(counts) / divisor for counts in zip(tally.dense, tally.sparse, strict=True))
        check_reports(self.label, tally.edited, tally.shifted, shares)
        self.drift.judge(ledger, optimizer, Sample(*tally.sample))
        self.watches.end()
        if tally.unreduced or any(tally.launched):
            # Outside inference mode, or the buckets could never be written again.
            with torch.inference_mode(False), torch.no_grad():
                self._become_local()
                self._reduce_dense(ledger, tally)
                self._reduce_others(ledger, tally)
            self._results = [parameter.grad for parameter in self._parameters]
            for finished in self._sums():
                finished.note(self.label, ledger.group.size())
        return tally.loss / divisor if tally.losses else None

    def skip(self, optimizer: Any) -> None:
        """For a step on the gradients as they are."""
        ledger = self._follow_group()
        self.watches.end()
        self._skipped += 1
        if self._skipped % _MOST_SKIPPED == 0 and optimizer.check_replicas:
            if ledger.group.size() > 1:
                self.drift.run(ledger, optimizer)

    def note_step(self, optimizer: Any) -> None:
        self._results = None
        for finished in self._sums():
            finished.note_step()
        if not self._skipped:
            self.drift.check_first_step(self._ledger, optimizer)

    def expect_skip_if_overflowed(self) -> None:
        """No step will mark such results as spent, and the next may be written over them."""
        sums = [grad.detach().sum() for grad in self._results or () if grad is not None]
        if not all(cmath.isfinite(total.item()) for total in sums):
            self.watches.note_overflow()
            self._become_local()

    def note_zero_grad(self) -> None:
        self._forget_gradients()
        self.placeholders.clear()
        for bucket in self._buckets:
            bucket.forget()
            if self.passes_per_step:
                bucket.count_passes_afresh()

    def abstention(self) -> Any:
        """A joined rank's first vote, which disowns the buckets that it launched early."""
        launched = [float(bucket.handle is not None) for bucket in self._buckets]
        if not any(launched):
            return None
        none = [0.0] * len(self._parameters)
        return Vote(
            0, 0, 0, 0, 0, 0, 0, 0, 0, 0, Sample(), none, none, none, launched, launched
        ).pack()

    def finish_early_calls(self) -> None:
        """Call only once every rank is known to have matched them."""
        self._skipped = 0
        for bucket in self._buckets:
            bucket.finish()
            bucket.count_passes_afresh()

    def reset(self) -> None:
        """Returns to the state of a new optimizer. All ranks must do so between the same steps."""
        self.drift.has_just_started = False
        self._forget_gradients()
        self._drop_buckets()

    def _follow_group(self) -> Ledger:
        if (ledger := ledger_of(self.group)) is not self._ledger:
            self._drop_buckets()
            self._ledger, self._skipped = ledger, 0
        return ledger

    def _forget_gradients(self) -> None:
        self._results = None
        self.watches.end()
        for finished in self._sums():
            finished.forget()

    def _drop_buckets(self) -> None:
        _remove_hooks(self._hooks)
        with undisturbed():
            for _, slot in self._slots.values():
                slot.vacate()
        self._buckets, self._slots, self._results = [], {}, None

    def _survey(self, optimizer: Any) -> None:
        parameters = parameters_of(optimizer)
        description = [(id(p), p.dtype, p.shape, p.stride(), p.device) for p in parameters]
        if description == self._description:
            return
        optimizer._adopt_parameters()
        self._description, self._is_changed, self._results = description, True, None
        known = set(parameters)
        ordered = [*(p for p in self._names if p in known), *parameters]
        self._parameters = list(dict.fromkeys(ordered))[::-1]
        facts = [
            (self._names.get(p), gradient_dtype(p), p.shape, _memory_order(p))
            for p in self._parameters
        ]
        options = self.options._replace(compressor=self.options.compressor is not None)
        self._layout = fingerprint((options, facts))

    def _drop_placeholders(self) -> None:
        while self.placeholders:
            grad = (parameter := self.placeholders.pop()).grad
            if grad is not None and not (grad._values() if grad.is_sparse else grad).any():
                parameter.grad = None

    def _vote(self, sample: Sample, stepping: bool, again: bool, loss: Any) -> Vote:
        grads = [parameter.grad for parameter in self._parameters]
        results = self._results
        is_reduced = results is not None and all(
            grad is result for grad, result in zip(grads, results, strict=True)
        )
        is_reduced = is_reduced and all(finished.is_whole for finished in self._sums())
        sparse = [grad is not None and grad.is_sparse for grad in grads]
        return Vote(
            1,
            stepping,
            again or not is_reduced,
            self._is_changed,
            loss is not None,
            0 if loss is None else loss,
            *self._layout,
            *self.watches.report(is_mean=self.options.op == "avg"),
            sample,
            [grad is not None and not grad.is_sparse for grad in grads],
            list(sparse),
            [grad.sparse_dim() if flag else 0 for grad, flag in zip(grads, sparse, strict=True)],
            [bucket.handle is not None for bucket in self._buckets],
            [bucket.handle is not None and not bucket.is_current() for bucket in self._buckets],
        )

    def _reduce_dense(self, ledger: Ledger, tally: Vote) -> None:
        options, wanted = self.options, set()
        for parameter, dense, sparse in zip(
            self._parameters, tally.dense, tally.sparse, strict=True
        ):
            if not options.compressor and (dense or (sparse and options.sparse_as_dense)):
                wanted.add(id(parameter))
        is_outdated = bool(tally.changed) or not wanted <= self._slots.keys()
        for bucket, launched in zip(self._buckets, tally.launched, strict=True):
            if launched and bucket.handle is None:
                bucket.launch(ledger, options.op)
        for bucket, stale in zip(self._buckets, tally.stale, strict=True):
            if stale or is_outdated:
                bucket.finish()
        if is_outdated:
            self._make_buckets(wanted | self._slots.keys())
        for bucket in self._buckets:
            if bucket.handle is None and any(id(s.parameter) in wanted for s in bucket.slots):
                bucket.launch(ledger, options.op)
        for bucket in self._buckets:
            bucket.finish()
            members = [slot for slot in bucket.slots if id(slot.parameter) in wanted]
            if members and options.compression == torch.float16 and not bucket.is_finite():
                for slot in members:  # Too large for fp16, unless they are infinite anyway.
                    slot.parameter.grad = reduce_exactly(ledger, slot.parameter, options.op)
            else:
                bucket.deliver(members)
            bucket.count_passes_afresh()

    def _reduce_others(self, ledger: Ledger, tally: Vote) -> None:
        op, _, compressor, predivide, sparse_as_dense, _ = self.options
        waiting: list[tuple[Any, Callable[[], Any]]] = []
        densified = []
        for index, parameter in enumerate(self._parameters):
            dense, sparse = tally.dense[index], tally.sparse[index]
            if not (dense or sparse):
                continue
            self._hook(parameter)
            if dense and not compressor:
                continue
            name = f"{self.label}/{index} {self._names.get(parameter, '')}"[:200]
            dimensions = int(tally.sparse_dimensions[index] // (sparse or 1))
            if not (dense or sparse_as_dense):
                own = sparse_gradient(parameter, dimensions)
                waiting.append((parameter, start_sparse_sum(ledger, own, name, op)))
                continue
            if compressor:
                finish = start_compressed(ledger, parameter, name, op, compressor, predivide)
                waiting.append((parameter, finish))
            if not dense:
                densified.append((parameter, dimensions))
        for parameter, finish in waiting:
            parameter.grad = finish()
        for parameter, dimensions in densified:
            parameter.grad = parameter.grad.to_sparse(dimensions)

    def _make_buckets(self, ids: set[int]) -> None:
        options, members = self.options, [p for p in self._parameters if id(p) in ids]
        self._drop_buckets()
        self._is_changed = False
        for index, run in enumerate(partition(members, options.compression, options.bucket_bytes)):
            dtype = wire_dtype(run[0], options.compression)
            bucket = Bucket(f"{self.label}/bucket {index}", run, dtype, options.predivide)
            self._buckets.append(bucket)
            for slot in bucket.slots:
                self._slots[id(slot.parameter)] = bucket, slot
                self._hook(slot.parameter)

    def _hook(self, parameter: Any) -> None:
        if id(parameter) in self._hooks:
            return
        # Weak, so that the model does not keep a discarded optimizer at work.
        reducer = weakref.proxy(self)
        self._hooks[id(parameter)] = add_hooks(parameter, lambda p: reducer._on_gradient(p))

    def _become_local(self) -> None:
        self._results = None
        for finished in self._sums():
            finished.take_share(self.label)

    def _sums(self) -> list[FinishedSum]:
        return self.watches.sums() if self.options.op == "sum" else []

    def _on_gradient(self, parameter: Any) -> None:
        self._results = None
        place, ledger = self._slots.get(id(parameter)), self._ledger
        if place is None or ledger is None:
            return
        bucket, slot = place
        slot.passes += 1
        slot.forget()
        is_due = slot.passes == (self.passes_per_step or slot.expected_passes)
        if is_due and bucket.handle is None and bucket.stage_early(slot):
            bucket.unready -= 1
            world = current_world()
            if not bucket.unready and world and session_of(ledger.group) is session_of(world):
                bucket.launch(ledger, self.options.op)


def _memory_order(parameter: Any) -> list[int]:
    axes = [axis for axis, length in enumerate(parameter.shape) if length > 1]
    return sorted(axes, key=torch.empty_like(parameter, device="meta").stride)


def _remove_hooks(hooks: dict[int, list[Any]]) -> None:
    while hooks:
        for hook in hooks.popitem()[1]:
            hook.remove()
