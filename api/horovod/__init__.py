"""Horovod's interface on KungFu: `import kungfu.horovod.torch as hvd`."""

__all__: list[str] = []
