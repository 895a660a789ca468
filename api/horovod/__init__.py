"""Horovod's interface on KungFu: `import kungfu.horovod.torch as hvd`."""

__all__: list[str] = []
__version__ = "0.28.1"  # of the interface, for scripts that test it
