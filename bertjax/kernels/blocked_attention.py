"""Attention arranged for a CPU, where each pass over the weights costs as much as a product.

A block of queries reads only the keys within its reach. The weights are never normalised
or transposed: the far smaller outputs are. All of it is in float32, since XLA lacks batched
bfloat16 products of some shapes. attention.py has the legend of shapes.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bertjax.kernels.attention import AttentionSpec, visible
from bertjax.kernels.dropout import Hashes, drop_attention

# More blocks skip more of the keys, but each adds to the time to compile.
LEAST_BLOCK, MOST_BLOCKS = 128, 4


def attend(qkv_RL3HK: Array, ids_RL: Array, hashes: Hashes | None, spec: AttentionSpec) -> Array:
    query, key, value = jnp.unstack(qkv_RL3HK, axis=2)
    scaled = query * query.shape[-1] ** -0.5
    query_RHLK, key_RHMK, value_RHMK = (jnp.float32(x.swapaxes(1, 2)) for x in (scaled, key, value))
    outputs = []
    for queries, keys in _blocks(ids_RL.shape[1], spec):
        mask = visible(ids_RL[:, queries], ids_RL[:, keys], spec, queries.start - keys.start)
        part = hashes and Hashes(hashes.query_RL[:, queries], hashes.key_RHL[..., keys])
        inputs = query_RHLK[:, :, queries], key_RHMK[:, :, keys], value_RHMK[:, :, keys]
        outputs.append(_block(spec.dropout, *inputs, mask, part))
    return jnp.concatenate(outputs, 2).swapaxes(1, 2).astype(query.dtype)


def _blocks(length: int, spec: AttentionSpec) -> Iterator[tuple[slice, slice]]:
    before, after = spec.reach(length)
    size = length if before == after == length else max(LEAST_BLOCK, -(-length // MOST_BLOCKS))
    for start in range(0, length, size):
        yield slice(start, start + size), slice(max(0, start - before), start + size + after)


def _dot(left: Array, right: Array, axis: int) -> Array:
    """Over the last axis of `left`, for each row and head."""
    return jax.lax.dot_general(left, right, (((3,), (axis,)), ((0, 1), (0, 1))))


def _over_queries(weights_RHLM: Array, x_RHLK: Array) -> Array:
    # Without a true copy, the compiler transposes the weights instead.
    x_RHKL = x_RHLK.swapaxes(2, 3)
    x_RHKL = jax.lax.optimization_barrier(x_RHKL.ravel()).reshape(x_RHKL.shape)
    return _dot(x_RHKL, weights_RHLM, 2).swapaxes(2, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _block(rate: float, *inputs: Any) -> Array:
    return _forward(rate, *inputs)[0]


def _forward(
    rate: float, query: Array, key: Array, value: Array, mask: Array, hashes: Hashes | None
) -> tuple[Array, tuple[Any, ...]]:
    # The compiler can fuse a sum with the products on either side, but not a selection.
    scores_RHLM = _dot(query, key, 3) + jax.lax.optimization_barrier(jnp.where(mask, 0.0, -1e30))
    weights_RHLM = jnp.exp(scores_RHLM - scores_RHLM.max(-1, keepdims=True))
    total_RHL1 = weights_RHLM.sum(-1, keepdims=True)
    kept_RHLM = drop_attention(weights_RHLM, hashes, rate)
    output = _dot(kept_RHLM, value, 2) / total_RHL1
    saved = query, key, value, weights_RHLM, kept_RHLM, total_RHL1, output
    return output, saved


def _backward(rate: float, saved: tuple[Any, ...], cotangent: Array) -> tuple[Any, ...]:
    query, key, value, weights_RHLM, kept_RHLM, total_RHL1, output = saved
    cotangent /= total_RHL1
    mean_RHL1 = (cotangent * output).sum(-1, keepdims=True)
    for_scores = kept_RHLM * _dot(cotangent, value, 3) - weights_RHLM * mean_RHL1
    for_key, for_value = _over_queries(for_scores, query), _over_queries(kept_RHLM, cotangent)
    return _dot(for_scores, key, 2), for_key, for_value, None, None


_block.defvjp(_forward, _backward)
