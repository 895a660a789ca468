"""What several front ends need of their frameworks. Only `_torch_private` imports torch."""
