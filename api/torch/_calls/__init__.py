"""Makes the collective calls of `kungfu.torch`, and keeps track of them for `join`."""
