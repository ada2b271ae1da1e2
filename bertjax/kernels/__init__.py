"""Attention, cross-entropy and dropout: a plain reference and the fast paths."""

from bertjax.kernels.hardware import leave_cuda_unstarted, leave_libtpu_unloaded

# Every way into JAX imports this package before it asks for a device.
leave_libtpu_unloaded()
leave_cuda_unstarted()
