"""Sums that show whether an array is the one that was saved. Orbax misses a changed bit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.sharding.rules import path_name


def checksums(tree: Any) -> dict[str, int]:
    """Each float32 array's bits, added up modulo 2^32, which no mesh can change."""
    return {path_name(path): int(_sum(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def host_checksum(array: np.ndarray) -> int:
    """The same sum of one array, computed without a device."""
    return int(array.view(np.uint32).sum(dtype=np.uint32))


@jax.jit
def _sum(array: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(array, jnp.uint32).sum(dtype=jnp.uint32)
