"""Puts a snapshot's values back into the script's own objects.

`_loader` does so in three steps. `_targets` chooses the object that takes each part, `_rebuilding`
writes the values (with `_unpickling` for pickles), and `_stale` watches those objects that had to
be replaced.
"""
