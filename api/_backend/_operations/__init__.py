"""PyTorch's collectives, written as operations for the engine."""
