"""Commits on disk: writing them at an interval, and resuming from them.

`_checkpointer` decides when to write, and from which checkpoint to resume. The ranks write and read
one `_together`. It keeps files (`_file`) in a folder (`_folder`), which it locks against other
jobs. In an elastic job it also notes the newest file in the membership record (`_newest`).
"""
