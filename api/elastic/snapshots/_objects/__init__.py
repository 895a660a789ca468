"""Models, optimizers and other objects that are saved and loaded by their contents."""
