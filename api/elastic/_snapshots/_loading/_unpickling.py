"""Unpickles the parts of a snapshot that are pickles, whichever release wrote them.

A pickle names a class by its module, and holds its instances' private attributes. So if a field
has one of KungFu's own objects inside another, both may be out of date, and are mended here.
"""

import io
import pickle
from typing import Any

# Where a class of an earlier release is now, if not in the public package above its old module.
_MOVED_MODULES = {
    "kungfu.horovod._errors": "kungfu.horovod._basics",
    "kungfu.tensorflow._callbacks": "kungfu.tensorflow.callbacks",
    "kungfu.tensorflow._learning_rate": "kungfu.tensorflow.callbacks",
    "kungfu.tensorflow._policies": "kungfu.tensorflow.callbacks",
    "kungfu.transport.protocol.frames": "kungfu.transport",
}
_RENAMED = {
    ("kungfu._state", "join"): ("kungfu._core", "join_world"),
    ("kungfu.horovod._process_sets", "_Everyone"): (
        "kungfu.horovod._process_sets",
        "_GlobalProcessSet",
    ),
}
# Those that only the dropped attributes of a State or a Sampler held.
_DROPPED_CLASSES = {"Block", "Checkpoints", "Commit", "Outliner", "Snapshot", "Spec", "_Plan"}

# The attributes of format 1, and a State's of format 2, that have another name now, or with None
# are dropped.
_STEP = {"total": "_total", "weight": "_weight"}
_GROUP = {"_chosen_group": "chosen_group"}
_RENAMED_ATTRIBUTES: dict[str, Any] = {
    "elastic.Sampler": _STEP | {"_is_drawn_from": "_was_iterated", "_lent": None, "_ordered": None},
    "elastic.TaskQueue": _STEP | {"_fingerprint": None},
    "elastic.State": dict.fromkeys(["_last", "_spare", "_checkpoints", "_has_synced"]),
    "horovod.ElasticSampler": {},
    "algorithms.Algorithm": _GROUP,
    "algorithms.PairAveraging": {"_passed_over": "slow_peers"},
    "monitors.GradientMonitor": _GROUP,
    "monitors.GradientNoiseScale": {"_terms": "terms"},
    "monitors.Throughput": _GROUP,
    "policies.PolicyRunner": {},
    "policies.ScheduledSize": {"_stages": "stages"},
    "tensorflow.BroadcastGlobalVariablesCallback": {"_group": "equal_weights_in"},
}


def unpickle(data: bytes, arrays: list[Any], *, version: int) -> Any:
    """Loads a pickle whose persistent ids are positions in `arrays`."""
    reader = _ArrayUnpickler(io.BytesIO(data))
    reader.arrays = arrays
    value = reader.load()
    # The memo holds every object that the pickle has made.
    for made in reader.memo.copy().values() if version < 3 else ():
        for cls in reversed(type(made).__mro__):
            if (path := cls.__module__.split("."))[0] == "kungfu":
                if (name := f"{path[1]}.{cls.__name__}") == "elastic.State" or version == 1:
                    _upgrade(made, cls, name)
    return value


class _ArrayUnpickler(pickle.Unpickler):
    arrays: list[Any]

    def persistent_load(self, position: int) -> Any:
        return self.arrays[position]

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            if not module.startswith("kungfu."):
                raise
        if module.startswith("kungfu.elastic.") and name in _DROPPED_CLASSES:
            return _Dropped
        public = _MOVED_MODULES.get(module, module.partition("._")[0])
        return super().find_class(*_RENAMED.get((module, name), (public, name)))


class _Dropped:
    """Takes the place of an object of a class that no longer exists."""

    def __new__(cls, *fields: Any) -> "_Dropped":
        return super().__new__(cls)


def _upgrade(x: Any, cls: Any, name: str) -> None:
    """Gives an old object the attributes that `cls`, one of its classes, has now."""
    if (renamed := _RENAMED_ATTRIBUTES.get(name)) is None:
        return
    old = {renamed.get(key, key): value for key, value in vars(x).items()}
    old.pop(None, None)
    vars(x).clear()
    # The constructor sets the attributes that are new. The old ones then overwrite the rest.
    match name:
        case "elastic.Sampler":
            cls.__init__(x, old["_length"], global_batch=1)
        case "elastic.TaskQueue":
            cls.__init__(x, old["_tasks"])
        case "elastic.State" | "algorithms.Algorithm" | "monitors.Throughput":
            cls.__init__(x)
        case "monitors.GradientMonitor":
            cls.__init__(x, 1, None)
        case "policies.PolicyRunner":
            cls.__init__(x, [], batch_size=1)
        case "horovod.ElasticSampler":
            cls.__init__(x, old["dataset"])
            # An epoch that has begun goes on in the order of that format.
            cls.load_state_dict(x, old | {"kind": "ElasticSampler", "version": 1})
    vars(x).update(old)
