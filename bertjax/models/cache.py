"""The KV cache for generation, as a plain pytree. M is its capacity in tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bertjax.config import ModelConfig


class LayerCache(NamedTuple):
    """One layer's keys and values. Heads come before positions, so decoding needs no transpose."""

    keys_RHMK: Array
    values_RHMK: Array


class Cache(NamedTuple):
    """Every layer's keys and values, with the sequence id of each cached token."""

    layers: tuple[LayerCache, ...]
    sequence_ids_RM: Array
    filled: Array
    """Columns in use. The caller keeps this within the capacity."""

    @property
    def capacity(self) -> int:
        return self.sequence_ids_RM.shape[1]


def empty_cache(model: ModelConfig, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
    shape = (rows, model.heads, capacity, model.head_size)
    layers = tuple(
        LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(model.layers)
    )
    return Cache(layers, jnp.zeros((rows, capacity), jnp.int32), jnp.zeros((), jnp.int32))


def append(stored: Array, new: Array, filled: Array | int, axis: int) -> Array:
    """Writes `new` into `stored` after the first `filled` entries along an axis."""
    return jax.lax.dynamic_update_slice_in_dim(stored, new, filled, axis)
