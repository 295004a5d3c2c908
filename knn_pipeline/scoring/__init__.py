"""The arithmetic of the method, in NumPy alone."""
