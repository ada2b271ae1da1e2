"""Scripts that make the figures in the manual."""
