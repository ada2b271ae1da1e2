"""From a step's number to its examples, masks and packed rows, in NumPy alone."""
