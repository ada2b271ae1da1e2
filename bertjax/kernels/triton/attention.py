"""Attention with sequence ids, a direction, a window and hashed dropout, tile by tile.

The weights [L, L] never reach memory. A program owns a tile of columns in one row and head, and
sweeps the other tiles that those columns can meet. The ids, direction and window reach the kernels
as a range for each column, so tiles outside all the ranges are skipped and tiles inside all of them
need no mask. Each result has one writer and no atomic sum, so results repeat bit for bit.

In a kernel, A is the program's own columns, B the other tile's, and K the features. Scores are in
base 2, where the exponential is one instruction.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bertjax.kernels.attention import KERNEL_RESULTS, AttentionSpec, ranges
from bertjax.kernels.dropout import Hashes, threshold
from bertjax.kernels.triton.dropout import kept
from bertjax.kernels.triton.launch import launch

SMALLEST_TILE = 16
# From (element bytes, padded head size) to (own columns, other columns, warps, stages).
# The sizes were chosen by their compiled register use, not by timing.
FORWARD = {
    (2, 64): (64, 64, 4, 3),
    (2, 128): (64, 32, 4, 3),
    (4, 64): (64, 32, 4, 2),
    (4, 128): (32, 16, 4, 2),
}
BACKWARD = {
    (2, 64): (64, 32, 4, 3),
    (2, 128): (64, 32, 8, 2),
    (4, 64): (32, 16, 4, 2),
    (4, 128): (16, 16, 4, 2),
}


@dataclass(frozen=True)
class Settings:
    length: int
    heads: int
    size: int
    padded_size: int
    own: int
    other: int
    ragged: bool
    """Whether a tile can pass the row's end."""
    scale: float
    scale_base_2: float
    threshold: int
    """The least hash that dropout keeps, or 0 for no dropout."""
    keep_rate: float


def attend(
    qkv_RL3HK: Array,
    ids_RL: Array,
    hashes: Hashes | None,
    spec: AttentionSpec,
    *,
    capability: int | None,
) -> Array:
    """Fused attention, called as kernels/attention.py describes."""
    before, after = spec.reach(ids_RL.shape[1])
    keys_R2L, queries_R2L = (
        jnp.stack(ranges(ids_RL, *reach), 1) for reach in ((before, after), (after, before))
    )
    rate, unread = (spec.dropout if hashes else 0.0), jnp.zeros(1, jnp.uint32)
    hashes = hashes or Hashes(unread, unread)
    return _attend(rate, capability, qkv_RL3HK, keys_R2L, queries_R2L, hashes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(rate: float, capability: int | None, *inputs: Any) -> Array:
    return _forward(rate, capability, *inputs)[0]


def _forward(
    rate: float, capability: int | None, qkv: Array, keys: Array, queries: Array, hashes: Hashes
) -> tuple[Array, tuple[Any, ...]]:
    rows, length, _, heads, size = qkv.shape
    outputs = [
        jax.ShapeDtypeStruct((rows, length, heads, size), qkv.dtype),
        jax.ShapeDtypeStruct((rows, heads, length), jnp.float32),
    ]
    results = _launch(attention_forward, FORWARD, rate, capability, [qkv, keys, *hashes], outputs)
    output, log_total_RHL = (checkpoint_name(x, KERNEL_RESULTS) for x in results)
    return output, (qkv, keys, queries, hashes, output, log_total_RHL)


def _backward(
    rate: float, capability: int | None, saved: tuple[Any, ...], cotangent: Array
) -> tuple[Any, ...]:
    qkv, keys, queries, hashes, output, log_total_RHL = saved
    # The mean, under the softmax, of the gradient for a query's weights. The kernel divides by the
    # share that dropout keeps only at its end.
    mean_RHL = (output.astype(jnp.float32) * cotangent).sum(-1).swapaxes(1, 2) * (1 - rate)
    inputs = [qkv, keys, queries, *hashes, cotangent, log_total_RHL, mean_RHL]
    [gradient] = _launch(attention_backward, BACKWARD, rate, capability, inputs, [qkv])
    return gradient, None, None, None


_attend.defvjp(_forward, _backward)


def _launch(
    kernel: Any,
    tilings: dict[tuple[int, int], tuple[int, int, int, int]],
    rate: float,
    capability: int | None,
    inputs: list[Array],
    outputs: list[Any],
) -> list[Array]:
    rows, length, _, heads, size = inputs[0].shape
    padded_size, whole = (max(SMALLEST_TILE, triton.next_power_of_2(n)) for n in (size, length))
    own, other, warps, stages = tilings[inputs[0].dtype.itemsize, max(64, padded_size)]
    own, other = min(own, whole), min(other, whole)
    settings = Settings(
        length=length,
        heads=heads,
        size=size,
        padded_size=padded_size,
        own=own,
        other=other,
        ragged=length % max(own, other) > 0,
        scale=size**-0.5,
        scale_base_2=size**-0.5 * math.log2(math.e),
        threshold=threshold(rate),
        keep_rate=1 - rate,
    )
    return launch(
        kernel,
        inputs,
        outputs,
        settings,
        programs=rows * heads * triton.cdiv(length, own),
        capability=capability,
        warps=warps,
        stages=stages,
    )


@triton.jit
def attention_forward(
    qkv: tl.tensor,
    key_ranges: tl.tensor,
    query_hashes: tl.tensor,
    key_hashes: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    S: tl.constexpr,
) -> None:
    width: tl.constexpr = S.heads * S.size
    row, head, first = _place(S)
    qkv += row * S.length * 3 * width + head * S.size
    by_head = (row * S.heads + head) * S.length
    own_A = first + tl.arange(0, S.own)
    start_A, stop_A, tiles = _reach(key_ranges + row * 2 * S.length, first, S)
    query_AK = _load_tile(qkv, own_A, 3 * width, S)
    if S.threshold > 0:
        hash_A = _load(query_hashes + row * S.length, own_A, S)

    # The largest score starts finite, so that a query with no key in a tile gets 0 and not NaN.
    most_A = tl.full([S.own], -1e30, tl.float32)
    total_A = tl.zeros([S.own], tl.float32)
    sum_AK = tl.zeros([S.own, S.padded_size], tl.float32)
    for masked in tl.static_range(2):
        for number in range(tiles[masked][0]):
            other_B = _columns(tiles[masked], number, S)
            key_BK = _load_tile(qkv + width, other_B, 3 * width, S)
            scores_AB = _dot(query_AK, tl.trans(key_BK), None)
            if masked:
                scores_AB = tl.where(_within(start_A, stop_A, other_B), scores_AB, -float("inf"))
            new_most_A = tl.maximum(most_A, tl.max(scores_AB, 1) * S.scale_base_2)
            weights_AB = tl.exp2(scores_AB * S.scale_base_2 - new_most_A[:, None])
            shrink_A = tl.exp2(most_A - new_most_A)
            most_A = new_most_A
            total_A = total_A * shrink_A + tl.sum(weights_AB, 1)
            if S.threshold > 0:
                hash_B = _load(key_hashes + by_head, other_B, S)
                weights_AB = tl.where(kept(hash_A, hash_B, S.threshold), weights_AB, 0.0)
            value_BK = _load_tile(qkv + 2 * width, other_B, 3 * width, S)
            sum_AK = _dot(weights_AB, value_BK, sum_AK * shrink_A[:, None])

    output += row * S.length * width + head * S.size
    _store_tile(output, own_A, width, sum_AK * (1 / (total_A * S.keep_rate))[:, None], S)
    tl.store(log_totals + by_head + own_A, most_A + tl.log2(total_A), own_A < S.length)


@triton.jit
def attention_backward(
    qkv: tl.tensor,
    key_ranges: tl.tensor,
    query_ranges: tl.tensor,
    query_hashes: tl.tensor,
    key_hashes: tl.tensor,
    cotangents: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    gradients: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The gradients of a tile's keys and values, and then of its queries. In a causal row, one
    sweep is long where the other is short."""
    width: tl.constexpr = S.heads * S.size
    row, head, first = _place(S)
    qkv += row * S.length * 3 * width + head * S.size
    gradients += row * S.length * 3 * width + head * S.size
    cotangents += row * S.length * width + head * S.size
    by_head = (row * S.heads + head) * S.length
    by_query = (query_hashes + row * S.length, log_totals + by_head, means + by_head)
    given = (qkv, cotangents, key_hashes + by_head, by_query)
    _key_gradients(given, query_ranges + row * 2 * S.length, first, gradients, S)
    _query_gradients(given, key_ranges + row * 2 * S.length, first, gradients, S)


@triton.jit
def _key_gradients(
    given: tl.tuple,
    query_ranges: tl.tensor,
    first: tl.tensor,
    gradients: tl.tensor,
    S: tl.constexpr,
) -> None:
    width: tl.constexpr = S.heads * S.size
    qkv, cotangents, key_hashes, by_query = given
    query_hashes, log_totals, means = by_query
    own_A = first + tl.arange(0, S.own)
    start_A, stop_A, tiles = _reach(query_ranges, first, S)
    key_AK = _load_tile(qkv + width, own_A, 3 * width, S)
    value_AK = _load_tile(qkv + 2 * width, own_A, 3 * width, S)
    if S.threshold > 0:
        hash_A = _load(key_hashes, own_A, S)

    for_key_AK = tl.zeros([S.own, S.padded_size], tl.float32)
    for_value_AK = tl.zeros([S.own, S.padded_size], tl.float32)
    for masked in tl.static_range(2):
        for number in range(tiles[masked][0]):
            other_B = _columns(tiles[masked], number, S)
            query_BK = _load_tile(qkv, other_B, 3 * width, S)
            cotangent_BK = _load_tile(cotangents, other_B, width, S)
            scores_AB = _dot(key_AK, tl.trans(query_BK), None) * S.scale_base_2
            weights_AB = tl.exp2(scores_AB - _load(log_totals, other_B, S)[None, :])
            if masked:
                weights_AB = tl.where(_within(start_A, stop_A, other_B), weights_AB, 0.0)
            kept_AB = weights_AB
            if S.threshold > 0:
                hash_B = _load(query_hashes, other_B, S)
                kept_AB = tl.where(kept(hash_A, hash_B, S.threshold), weights_AB, 0.0)
            for_value_AK = _dot(kept_AB, cotangent_BK, for_value_AK)
            for_scores_AB = kept_AB * _dot(value_AK, tl.trans(cotangent_BK), None)
            for_scores_AB -= weights_AB * _load(means, other_B, S)[None, :]
            for_key_AK = _dot(for_scores_AB, query_BK, for_key_AK)
    _store_tile(gradients + width, own_A, 3 * width, for_key_AK * (S.scale / S.keep_rate), S)
    _store_tile(gradients + 2 * width, own_A, 3 * width, for_value_AK * (1 / S.keep_rate), S)


@triton.jit
def _query_gradients(
    given: tl.tuple, key_ranges: tl.tensor, first: tl.tensor, gradients: tl.tensor, S: tl.constexpr
) -> None:
    width: tl.constexpr = S.heads * S.size
    qkv, cotangents, key_hashes, by_query = given
    query_hashes, log_totals, means = by_query
    own_A = first + tl.arange(0, S.own)
    start_A, stop_A, tiles = _reach(key_ranges, first, S)
    query_AK = _load_tile(qkv, own_A, 3 * width, S)
    cotangent_AK = _load_tile(cotangents, own_A, width, S)
    log_total_A = _load(log_totals, own_A, S)
    mean_A = _load(means, own_A, S)
    if S.threshold > 0:
        hash_A = _load(query_hashes, own_A, S)

    for_query_AK = tl.zeros([S.own, S.padded_size], tl.float32)
    for masked in tl.static_range(2):
        for number in range(tiles[masked][0]):
            other_B = _columns(tiles[masked], number, S)
            key_BK = _load_tile(qkv + width, other_B, 3 * width, S)
            value_BK = _load_tile(qkv + 2 * width, other_B, 3 * width, S)
            scores_AB = _dot(query_AK, tl.trans(key_BK), None) * S.scale_base_2
            weights_AB = tl.exp2(scores_AB - log_total_A[:, None])
            if masked:
                weights_AB = tl.where(_within(start_A, stop_A, other_B), weights_AB, 0.0)
            for_weights_AB = _dot(cotangent_AK, tl.trans(value_BK), None)
            if S.threshold > 0:
                hash_B = _load(key_hashes, other_B, S)
                for_weights_AB = tl.where(kept(hash_A, hash_B, S.threshold), for_weights_AB, 0.0)
            for_scores_AB = weights_AB * (for_weights_AB - mean_A[:, None])
            for_query_AK = _dot(for_scores_AB, key_BK, for_query_AK)
    _store_tile(gradients, own_A, 3 * width, for_query_AK * (S.scale / S.keep_rate), S)


@triton.jit
def _place(S: tl.constexpr) -> tl.tuple:
    """This program's row, head and first column. A head's tiles run side by side, to share the
    cache, and its last ones first, since in a causal row they take the longest."""
    tiles: tl.constexpr = (S.length + S.own - 1) // S.own
    program = tl.program_id(0)
    row = (program // (tiles * S.heads)).to(tl.int64)
    return row, program // tiles % S.heads, (tiles - 1 - program % tiles) * S.own


@triton.jit
def _reach(row_ranges: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The own columns' ranges, then the tiles that need no mask and those that do. Each set of
    tiles is a count, a first tile, and the place and size of a gap."""
    starts, stops = row_ranges, row_ranges + S.length
    last = tl.minimum(first + S.own, S.length) - 1
    low = tl.load(starts + first) // S.other
    high = tl.cdiv(tl.load(stops + last), S.other)
    inner_low = tl.cdiv(tl.load(starts + last), S.other)
    inner = tl.maximum(tl.load(stops + first) // S.other - inner_low, 0)
    tiles = ((inner, inner_low, high, 0), (high - low - inner, low, inner_low, inner))
    own_A = first + tl.arange(0, S.own)
    return _load(starts, own_A, S), _load(stops, own_A, S), tiles


@triton.jit
def _columns(tiles: tl.tuple, number: tl.tensor, S: tl.constexpr) -> tl.tensor:
    tile = tiles[1] + number
    tile += tl.where(tile >= tiles[2], tiles[3], 0)
    return tile * S.other + tl.arange(0, S.other)


@triton.jit
def _within(start_A: tl.tensor, stop_A: tl.tensor, other_B: tl.tensor) -> tl.tensor:
    return (other_B[None, :] >= start_A[:, None]) & (other_B[None, :] < stop_A[:, None])


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    # By default Triton rounds float32 inputs to TF32's ten bits. Three matmuls keep about 21.
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit
def _load(values: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.ragged:
        return tl.load(values + columns, columns < S.length, 0)
    return tl.load(values + columns)


@triton.jit
def _tile(values: tl.tensor, columns: tl.tensor, stride: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    features = tl.arange(0, S.padded_size)[None, :]
    inside = (columns[:, None] < S.length) & (features < S.size)
    return values + columns[:, None] * stride + features, inside


@triton.jit
def _load_tile(
    values: tl.tensor, columns: tl.tensor, stride: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    pointers, inside = _tile(values, columns, stride, S)
    if S.ragged or S.size < S.padded_size:
        return tl.load(pointers, inside, 0.0)
    return tl.load(pointers)


@triton.jit
def _store_tile(
    values: tl.tensor, columns: tl.tensor, stride: tl.constexpr, x: tl.tensor, S: tl.constexpr
) -> None:
    pointers, inside = _tile(values, columns, stride, S)
    tl.store(pointers, x.to(values.dtype.element_ty), inside)
