"""From files to examples to packed rows, in NumPy alone."""
