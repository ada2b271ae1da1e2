"""The GPU kernels, in Triton. Only this package imports Triton, which may not be installed."""
