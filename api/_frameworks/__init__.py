"""What both elastic states and `kungfu.torch` need of PyTorch, without importing it."""
