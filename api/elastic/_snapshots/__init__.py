"""Copies of a State's fields, and how they are put back.

Taking one: `_outline` takes the fields apart into outlines and a list of arrays, with `_adapters`
for models and optimizers, and `_generators` for random ones. `_snapshot` then copies the arrays
into a buffer (`_arrays`), once each, even if they share memory (`_memory`).

Putting one back: `_loading` writes the values into the script's own objects. For a snapshot from
another process, which `_hand_over` brings, `_initial_values` says which of those may be written to.
"""

from kungfu.elastic._snapshots._adapters import ObjectAdapter as ObjectAdapter
from kungfu.elastic._snapshots._adapters import register_adapter as register_adapter
