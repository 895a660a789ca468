"""Objects that the training function builds anew in each membership, and their shards.

`_binding` splits such an object's state dict. Its `DTensor`s leave their local parts to `_store`,
which keeps a copy of each rank's on another host. The rest is a field like any other. When the next
membership binds a new object, `_resharding` fetches the parts that each rank has in the new layout.
`_bound` leads these steps, and `_objects` has the checks.
"""
