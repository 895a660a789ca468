"""Calls Python functions of NumPy arrays, such as collectives, from eager or compiled steps."""
