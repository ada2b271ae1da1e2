"""Tunes the C library's heap, which holds a CPU step's scratch memory."""

import ctypes
import functools
import mmap
import os
import platform
from importlib.util import find_spec
from pathlib import Path

import jax

from bertjax.kernels.chips import has_tpu

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
MADV_HUGEPAGE = 14
USERS_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_")


def keep_freed_memory() -> None:
    """XLA frees its scratch memory after every step, and glibc unmaps it. Faulting those pages in
    again takes over a quarter of a step's time.

    This works fully only before JAX starts its threads, so it cannot ask JAX for the device.
    """
    if any(name in os.environ for name in USERS_SETTINGS):
        return
    accelerator = has_tpu() or find_spec("jax_plugins")
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not accelerator
    if on_cpu and platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
        _ask_for_huge_pages()


@functools.cache
def _ask_for_huge_pages() -> None:
    """Most Linux systems give huge pages only on request, and a request covers only addresses that
    exist. So the heap is stretched first. What is never touched takes no memory."""
    import resource

    caps = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    try:
        strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return
    if strict or caps != {resource.RLIM_INFINITY}:
        return  # Here even untouched addresses count against a limit.
    libc, size = ctypes.CDLL(None), os.sysconf("SC_PHYS_PAGES") * 3 // 4 * mmap.PAGESIZE
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
