"""Attention: the mask, the reference in plain JAX, and the cuDNN, splash and CPU kernels.

R rows, L queries, M keys, H heads, K features of a head. A sequence is a run of columns with one
id. Padding has id 0 and attends to itself, so no query is left without a key.

Every kernel is called as `attend(qkv_RL3HK, ids_RL, hashes, spec)` and returns [R, L, H, K]. The
queries, keys and values come in one array, from the fused QKV projection. `hashes` is None when
dropout is off.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.config import Direction
from bertjax.kernels import parts
from bertjax.kernels.dropout import Hashes, drop_attention
from bertjax.kernels.matrices import by_rows

SPLASH_BLOCK, CACHE_BLOCK = 128, 32
KERNEL_RESULTS = "attention_results"
"""The name by which jax.checkpoint can keep what a kernel's backward pass reads."""


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention mask and dropout rate."""

    direction: Direction = "both"
    window: int | None = None
    """A query sees only the keys that are at most this many positions away."""
    dropout: float = 0.0

    def reach(self, length: int) -> tuple[int, int]:
        """How many columns a query can see before itself and after itself, in a row of `length`."""
        most = length if self.window is None else min(self.window, length)
        return (0 if self.direction == "right" else most), (0 if self.direction == "left" else most)


def visible(
    query_ids_RL: Array, key_ids_RM: Array, spec: AttentionSpec, offset: Array | int = 0
) -> Array:
    """The mask [R, 1, L, M], for queries that start `offset` columns into the keys."""
    mask_RLM = query_ids_RL[:, :, None] == key_ids_RM[:, None, :]
    query_L = offset + jnp.arange(query_ids_RL.shape[1])
    key_M = jnp.arange(key_ids_RM.shape[1])
    if spec.direction != "both":
        ahead_LM = key_M - query_L[:, None]
        mask_RLM &= ahead_LM <= 0 if spec.direction == "left" else ahead_LM >= 0
    if spec.window is not None:
        # A cache may hold padding in the middle of a sequence, which the window must not count.
        place_RM = jnp.cumsum(key_ids_RM > 0, 1)
        mask_RLM &= abs(place_RM[:, None] - place_RM[:, query_L, None]) <= spec.window
    return mask_RLM[:, None]


def ranges(ids_RL: Array, before: int, after: int) -> tuple[Array, Array]:
    """Returns the half-open range of columns that each column attends to.

    Starts and stops never decrease along a row, so a tile's first and last columns bound the whole
    tile. With `spec.reach(L)` the ranges are each query's keys, and with the reach reversed they
    are each key's queries.
    """
    length = ids_RL.shape[1]
    column_L, changes = jnp.arange(length), ids_RL[:, 1:] != ids_RL[:, :-1]
    opens_RL, closes_RL = (jnp.pad(changes, ((0, 0), side)) for side in ((1, 0), (0, 1)))
    start_RL = jax.lax.cummax(jnp.where(opens_RL, column_L, 0), 1)
    stop_RL = jax.lax.cummin(jnp.where(closes_RL, column_L + 1, length), 1, reverse=True)
    return jnp.maximum(start_RL, column_L - before), jnp.minimum(stop_RL, column_L + after + 1)


def attention_weights(query_RLHK: Array, key_RMHK: Array, mask_R1LM: Array) -> Array:
    """Returns the masked softmax of the scaled scores, which is always computed in float32."""
    scores_RHLM = jnp.einsum("rlhk,rmhk->rhlm", query_RLHK * _scale(query_RLHK), key_RMHK)
    scores_RHLM = jnp.where(mask_R1LM, scores_RHLM.astype(jnp.float32), -1e30)
    return jax.nn.softmax(scores_RHLM).astype(query_RLHK.dtype)


def weighted_values(weights_RHLM: Array, value_RMHK: Array) -> Array:
    return jnp.einsum("rhlm,rmhk->rlhk", weights_RHLM, value_RMHK)


def reference(qkv_RL3HK: Array, ids_RL: Array, hashes: Hashes | None, spec: AttentionSpec) -> Array:
    """Attention in plain JAX, against which every kernel is tested."""
    query, key, value = jnp.unstack(qkv_RL3HK, axis=2)
    if bands := parts.bands(ids_RL.shape[1], *spec.reach(ids_RL.shape[1])):
        attend = functools.partial(_plain, spec.dropout)
        return _banded(attend, bands, query, key, value, ids_RL, hashes, spec)
    return _over_keys(query, key, value, ids_RL, ids_RL, hashes, spec, 0)


def cached(
    query_RLHK: Array,
    key_RMHK: Array,
    value_RMHK: Array,
    query_ids_RL: Array,
    key_ids_RM: Array,
    spec: AttentionSpec,
    filled: Array | int,
    one_cpu: bool = False,
) -> Array:
    """Attention with no dropout over a cache, whose columns from `filled` on are the queries' own.

    With a window, only the cached tokens within it are read.
    """
    length, window = query_ids_RL.shape[1], spec.window
    if window is not None and 2 * (window + length) <= key_ids_RM.shape[1]:
        # Padding may lie anywhere in the cache, so the last tokens are found by counting.
        count_RM = jnp.cumsum((key_ids_RM > 0) & (jnp.arange(key_ids_RM.shape[1]) < filled), 1)
        wanted_RW = count_RM[:, -1:] + jnp.arange(1 - window, 1)
        past_RW = jax.vmap(jnp.searchsorted)(count_RM, wanted_RW)
        columns = jnp.concatenate([past_RW, filled + jnp.indices(query_ids_RL.shape)[1]], 1)
        past_ids_RW = jnp.take_along_axis(key_ids_RM, past_RW, 1) * (wanted_RW > 0)
        key_ids_RM, filled = jnp.concatenate([past_ids_RW, query_ids_RL], 1), window
        # The cache has its heads before its columns.
        take = jax.vmap(lambda x_MHK, chosen: x_MHK.swapaxes(0, 1)[:, chosen].swapaxes(0, 1))
        key_RMHK, value_RMHK = take(key_RMHK, columns), take(value_RMHK, columns)
    inputs = query_RLHK, key_RMHK, value_RMHK
    if one_cpu and length == 1:
        return _over_filled(*inputs, visible(query_ids_RL, key_ids_RM, spec, filled), filled)
    return _over_keys(*inputs, query_ids_RL, key_ids_RM, None, spec, filled)


def _over_filled(
    query_R1HK: Array, key_RMHK: Array, value_RMHK: Array, mask_R11M: Array, filled: Array | int
) -> Array:
    """One query's attention, a block of keys at a time with a running softmax.

    The empty part of the cache is never read. And for a product with the whole of a single row's
    cache, XLA would transpose it at every step.
    """
    capacity = key_RMHK.shape[1]
    size, query_RHK = min(CACHE_BLOCK, capacity), jnp.float32(query_R1HK[:, 0] * _scale(query_R1HK))
    arrays = key_RMHK.swapaxes(1, 2), value_RMHK.swapaxes(1, 2), mask_R11M[:, 0]

    def add(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top_RH1, total_RH1, output_RHK = sums
        start = block * size
        key, value, mask = (
            jax.lax.dynamic_slice_in_dim(x, start, size, 2, allow_negative_indices=False)
            for x in arrays
        )
        # A slice that would pass the end is moved back, over columns that are counted already.
        mask &= jnp.arange(size) >= start + size - capacity
        scores = jnp.where(mask, jnp.einsum("rhk,rhmk->rhm", query_RHK, jnp.float32(key)), -1e30)
        higher_RH1 = jnp.maximum(top_RH1, scores.max(-1, keepdims=True))
        weights, shrink_RH1 = jnp.exp(scores - higher_RH1), jnp.exp(top_RH1 - higher_RH1)
        more_RHK = jnp.einsum("rhm,rhmk->rhk", weights, jnp.float32(value))
        total_RH1 = total_RH1 * shrink_RH1 + weights.sum(-1, keepdims=True)
        return higher_RH1, total_RH1, output_RHK * shrink_RH1 + more_RHK

    zeros_RH1 = jnp.zeros_like(query_RHK[..., :1])
    first = zeros_RH1 - 1e30, zeros_RH1, jnp.zeros_like(query_RHK)
    _, total_RH1, output_RHK = jax.lax.fori_loop(0, filled // size + 1, add, first)
    return (output_RHK / total_RH1)[:, None].astype(query_R1HK.dtype)


def _over_keys(
    query_RLHK: Array,
    key_RMHK: Array,
    value_RMHK: Array,
    query_ids_RL: Array,
    key_ids_RM: Array,
    hashes: Hashes | None,
    spec: AttentionSpec,
    offset: Array | int,
) -> Array:
    """Attention in plain JAX, for queries that start `offset` columns into the keys."""

    def attend(take: Callable[..., Array], start: Array | int) -> Array:
        mask = visible(take(query_ids_RL), key_ids_RM, spec, offset + start)
        part = hashes and hashes._replace(query_RL=take(hashes.query_RL))
        return _plain(spec.dropout, take(query_RLHK), key_RMHK, value_RMHK, mask, part)

    return parts.in_turn(attend, query_ids_RL.shape[1], key_ids_RM.shape[1])


def _plain(
    rate: float, query: Array, key: Array, value: Array, mask: Array, hashes: Hashes | None
) -> Array:
    return weighted_values(drop_attention(attention_weights(query, key, mask), hashes, rate), value)


def _banded(
    attend: Callable[..., Array],
    bands: parts.Bands,
    query: Array,
    key: Array,
    value: Array,
    ids_RL: Array,
    hashes: Hashes | None,
    spec: AttentionSpec,
    axis: int = 1,
) -> Array:
    """Calls `attend(query, key, value, mask, hashes)` with a row for each band, and joins the
    outputs. The columns of the queries, keys and values are along `axis`."""
    mask = visible(bands.of_queries(ids_RL), bands.of_keys(ids_RL), spec, bands.before * bands.size)
    hashes = hashes and Hashes(bands.of_queries(hashes.query_RL), bands.of_keys(hashes.key_RHL, 2))
    key, value = bands.of_keys(key, axis), bands.of_keys(value, axis)
    output = attend(bands.of_queries(query, axis), key, value, mask, hashes).swapaxes(1, axis)
    return output.reshape(len(ids_RL), -1, *output.shape[2:])[:, : ids_RL.shape[1]]


def cudnn(
    qkv_RL3HK: Array, ids_RL: Array, hashes: Hashes | None, spec: AttentionSpec, *, packed: bool
) -> Array:
    """cuDNN's fused attention, for NVIDIA GPUs."""
    assert hashes is None, "cuDNN's own dropout would not repeat when a run resumes."

    def attend(query: Array, key: Array, value: Array, mask: Array | None, _: None) -> Array:
        return jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=mask is None, implementation="cudnn"
        )

    query, key, value = jnp.unstack(qkv_RL3HK, axis=2)
    if bands := parts.bands(ids_RL.shape[1], *spec.reach(ids_RL.shape[1])):
        return _banded(attend, bands, query, key, value, ids_RL, None, spec)
    dense = _needs_ids(spec, packed) or spec.window is not None
    return attend(query, key, value, visible(ids_RL, ids_RL, spec) if dense else None, None)


def splash(
    qkv_RL3HK: Array,
    ids_RL: Array,
    hashes: Hashes | None,
    spec: AttentionSpec,
    *,
    packed: bool,
    interpret: bool = False,
) -> Array:
    """JAX's splash attention, for TPUs."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    assert hashes is None, "Splash attention has no dropout."
    query, key, value = jnp.unstack(qkv_RL3HK, axis=2)
    _, length, heads, _ = query.shape
    shape = (length, length)
    mask: tpu.Mask
    if spec.window is not None:
        mask = tpu.LocalMask(shape, spec.reach(length), offset=0)
    elif spec.direction == "right":
        mask = tpu.NumpyMask(np.triu(np.ones(shape, bool)))
    else:
        mask = tpu.CausalMask(shape) if spec.direction == "left" else tpu.FullMask(shape)
    block = math.gcd(length, 4 * SPLASH_BLOCK)
    # The fused backward pass writes a gradient of all the queries for each block of keys.
    is_local = spec.window is not None
    backward: dict[str, Any] = {"block_q_dq": block, "block_kv_dq": block} if is_local else {}
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * heads),
        block_sizes=tpu.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            use_fused_bwd_kernel=not is_local,
            **backward,
        ),
        residual_checkpoint_name=KERNEL_RESULTS,
        interpret=interpret,
    )
    ids = tpu.SegmentIds(q=ids_RL, kv=ids_RL) if _needs_ids(spec, packed) else None
    # The kernel wants heads before positions, and leaves the scaling to its caller.
    inputs_RHLK = [x.swapaxes(1, 2) for x in (query * _scale(query), key, value)]
    return jax.vmap(kernel)(*inputs_RHLK, ids).swapaxes(1, 2)


def _scale(query: Array) -> float:
    return query.shape[-1] ** -0.5


def _needs_ids(spec: AttentionSpec, packed: bool) -> bool:
    """Whether the mask needs sequence ids. An unpacked causal row never attends to its padding."""
    return packed or spec.direction != "left"


# More blocks skip more of the keys, but each adds to the time to compile.
LEAST_BLOCK, MOST_BLOCKS = 128, 4


def blocked(qkv_RL3HK: Array, ids_RL: Array, hashes: Hashes | None, spec: AttentionSpec) -> Array:
    """Attention arranged for a CPU, where each pass over the weights costs as much as a matmul.

    A block of queries reads only the keys within its reach. The weights are never normalised or
    transposed: the far smaller outputs are. Everything is in float32, since XLA lacks batched
    bfloat16 products of some shapes.
    """
    query, key, value = jnp.unstack(qkv_RL3HK, axis=2)
    scaled = query * query.shape[-1] ** -0.5
    query_RHLK, key_RHMK, value_RHMK = (jnp.float32(x.swapaxes(1, 2)) for x in (scaled, key, value))
    attend = functools.partial(_block, spec.dropout)
    if bands := parts.bands(ids_RL.shape[1], *spec.reach(ids_RL.shape[1])):
        inputs = query_RHLK, key_RHMK, value_RHMK
        return _banded(attend, bands, *inputs, ids_RL, hashes, spec, 2).astype(query.dtype)

    def block(queries: slice, keys: slice) -> Array:
        key, value, key_ids_RM = key_RHMK[:, :, keys], value_RHMK[:, :, keys], ids_RL[:, keys]

        def some(take: Callable[..., Array], start: Array | int) -> Array:
            offset = queries.start - keys.start + start
            mask = visible(take(ids_RL[:, queries]), key_ids_RM, spec, offset)
            part = hashes and Hashes(take(hashes.query_RL[:, queries]), hashes.key_RHL[..., keys])
            return attend(take(query_RHLK[:, :, queries], 2), key, value, mask, part)

        return parts.in_turn(some, ids_RL[:, queries].shape[1], key_ids_RM.shape[1], 2)

    outputs = [block(*each) for each in _blocks(ids_RL.shape[1], spec)]
    return jnp.concatenate(outputs, 2).swapaxes(1, 2).astype(query.dtype)


def _blocks(length: int, spec: AttentionSpec) -> Iterator[tuple[slice, slice]]:
    before, after = spec.reach(length)
    size = length if before == after == length else max(LEAST_BLOCK, -(-length // MOST_BLOCKS))
    for start in range(0, length, size):
        yield slice(start, start + size), slice(max(0, start - before), start + size + after)


def _dot(left: Array, right: Array, axis: int) -> Array:
    """Contracts the last axis of `left` with `axis` of `right`, for each row and head."""
    return jax.lax.dot_general(left, right, (((3,), (axis,)), ((0, 1), (0, 1))))


def _over_queries(weights_RHLM: Array, x_RHLK: Array) -> Array:
    # Without a true copy, the compiler transposes the weights instead.
    x_RHKL = by_rows(x_RHLK.swapaxes(2, 3))
    return _dot(x_RHKL, weights_RHLM, 2).swapaxes(2, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _block(rate: float, *inputs: Any) -> Array:
    return _forward(rate, *inputs)[0]


def _forward(
    rate: float, query: Array, key: Array, value: Array, mask: Array, hashes: Hashes | None
) -> tuple[Array, tuple[Any, ...]]:
    # The compiler can fuse an addition with the matmuls on either side, but not a `where`.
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
