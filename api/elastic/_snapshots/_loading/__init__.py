"""Puts a snapshot's values back into the script's own objects.

`_rebuilding` does so, with `_unpickling` for pickles. `_targets` chooses the object that takes each
part, and `_stale` watches those objects that had to be replaced.
"""
