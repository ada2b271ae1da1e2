"""Savings in the libraries under a tiny run, whose fixed costs are nearly all of its time."""

import collections
import zlib

import jax
import orbax.checkpoint as ocp
from jax._src import compilation_cache, compiler
from orbax.checkpoint._src.serialization import tensorstore_utils

# Loading a program from the disk takes a fifth as long as compiling it. Each holds some 400 memory
# maps, of which a process may have 65,000.
LOADED, MOST_LOADED = collections.OrderedDict(), 32


def keep_programs_loaded(patch):
    """Puts the latest programs in front of JAX's cache on the disk, under that cache's own keys."""
    read, write = compiler._cache_read, compiler._cache_write
    with_callbacks = set()

    def keep(key, program):
        LOADED[key] = program
        LOADED.move_to_end(key)
        if len(LOADED) > MOST_LOADED:
            LOADED.popitem(last=False)

    def reading(name, key, *rest):
        if any(rest[3:]):
            with_callbacks.add(key)
            return read(name, key, *rest)
        program, seconds = (kept, 0) if (kept := LOADED.get(key)) else read(name, key, *rest)
        if program:
            keep(key, program)
        return program, seconds

    def writing(key, seconds, name, backend, program, *rest):
        # A program with callbacks is bound to them. JAX 0.11 names those only as it reads.
        if seconds > 0.2 and key not in with_callbacks and not any(rest):
            keep(key, program)
        write(key, seconds, name, backend, program, *rest)

    patch.setattr(compiler, "_cache_read", reading)
    patch.setattr(compiler, "_cache_write", writing)
    if not (compilation_cache.zstd or compilation_cache.zstandard):
        patch.setattr(compilation_cache, "compress_executable", lambda x: zlib.compress(x, 1))


def save_simply(patch):
    """Has Orbax write a replicated array from one device, as it does on GPUs, and not wait for the
    disk. It would compile a slice for each shape and device. Other processes save as users' do."""
    arrays = ocp.type_handlers.get_type_handler(jax.Array)
    patch.setattr(arrays, "_use_replica_parallel", False, raising=False)
    patch.setitem(tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT, "file_io_sync", False)
