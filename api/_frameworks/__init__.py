"""What several front ends need of PyTorch and NumPy. Only `_torch_private` imports torch."""
