"""Attention with sequence ids and hashed dropout as Pallas kernels for a GPU.

No kernel stores the weights [L, L]: each goes through them a block at a time, and makes their
mask again from the same hashes as XLA attention. Each block of a result has one writer, so the
results repeat bit for bit. In a kernel, Q and M are a block's queries and keys, and K the features.
"""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertjax.config import Direction
from bertjax.kernels.dropout import Hashes, dropped

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 64


class _Settings(NamedTuple):
    direction: Direction
    rate: float
    block: int
    interpret: bool


class _Inputs(NamedTuple):
    """Whole arrays outside a kernel, and one row's and head's part of them within."""

    query: Any
    key: Any
    value: Any
    ids: Any
    query_hash: Any
    key_hash: Any


def attend(
    query: Array,
    key: Array,
    value: Array,
    ids_RL: Array,
    hashes: Hashes | None = None,
    *,
    direction: Direction,
    rate: float,
    interpret: bool = False,
) -> Array:
    rows, length, heads, _ = query.shape
    settings = _Settings(
        direction, rate if hashes else 0.0, math.gcd(length, LARGEST_BLOCK), interpret
    )
    unused = Hashes(ids_RL.astype(jnp.uint32), jnp.zeros((rows, heads, length), jnp.uint32))
    return _attend(settings, _Inputs(query, key, value, ids_RL, *(hashes or unused)))


def triton() -> ModuleType | None:
    """Pallas's backend for these kernels. Without it, they can only be interpreted."""
    try:
        return importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return None


def obstacle(length: int, head_size: int, *, interpret: bool) -> str | None:
    if length % SMALLEST_BLOCK:
        return f"it needs a length that is a multiple of {SMALLEST_BLOCK}"
    if head_size < SMALLEST_BLOCK or head_size & (head_size - 1):
        return f"it needs a head size that is a power of two, from {SMALLEST_BLOCK} on"
    if not (interpret or triton()):
        return "it needs Pallas's Triton backend, which only JAX 0.11 and earlier have"
    return None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, inputs: _Inputs) -> Array:
    return _forward(settings, inputs)[0]


def _forward(settings: _Settings, inputs: _Inputs) -> tuple[Array, tuple[_Inputs, Array, Array]]:
    like = jax.ShapeDtypeStruct(inputs.key_hash.shape, jnp.float32)
    output, log_total = _launch(_output_kernel, settings, [inputs], [inputs.query, like])
    return output, (inputs, output, log_total)


def _backward(
    settings: _Settings, saved: tuple[_Inputs, Array, Array], cotangent: Array
) -> tuple[_Inputs]:
    inputs, output, log_total = saved
    # The mean, under the softmax, of the gradient for a query's weights.
    mean_RHL = (output.astype(jnp.float32) * cotangent).sum(-1).swapaxes(1, 2)
    given = [inputs, cotangent, log_total, mean_RHL]
    [for_query] = _launch(_query_kernel, settings, given, [inputs.query])
    for_key, for_value = _launch(_key_kernel, settings, given, [inputs.key, inputs.value])
    return (_Inputs(for_query, for_key, for_value, None, None, None),)


_attend.defvjp(_forward, _backward)


def _launch(
    kernel: Callable[..., None], settings: _Settings, given: list[Any], results: list[Any]
) -> list[Array]:
    """Runs a kernel for each block of positions of each row and head."""
    from jax.experimental import pallas

    rows, length, heads, size = given[0].query.shape
    backend = None if settings.interpret else triton()

    def part(x: Any, extent: int, moves: int) -> Any:
        """`x` is [R, L], [R, H, L] or [R, L, H, K]."""
        if x.ndim == 2:
            return pallas.BlockSpec((None, extent), lambda b, h, r: (r, b * moves))
        if x.ndim == 3:
            return pallas.BlockSpec((None, None, extent), lambda b, h, r: (r, h, b * moves))
        return pallas.BlockSpec((None, extent, None, size), lambda b, h, r: (r, b * moves, h, 0))

    def program(*references: Any) -> None:
        kernel(settings, pallas.program_id(0), *references)

    return pallas.pallas_call(
        program,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        grid=(length // settings.block, heads, rows),
        in_specs=jax.tree.map(lambda x: part(x, length, 0), given),
        out_specs=[part(x, settings.block, 1) for x in results],
        compiler_params=backend.CompilerParams(num_warps=4, num_stages=2) if backend else None,
        interpret=settings.interpret,
        name=f"attention{kernel.__name__}",
    )(*given)


def _output_kernel(
    settings: _Settings, own: Array, inputs: _Inputs, output: Any, log_total: Any
) -> None:
    query_QK = _block(settings, inputs.query, own)

    def add(other: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sum_QK, old_Q, total_Q = carry
        key_MK, value_MK = (_block(settings, x, other) for x in (inputs.key, inputs.value))
        scores_QM, drop = _scores(settings, inputs, query_QK, key_MK, own, other)
        most_Q = jnp.maximum(old_Q, scores_QM.max(1))
        weights_QM, shrink_Q = jnp.exp(scores_QM - most_Q[:, None]), jnp.exp(old_Q - most_Q)
        sum_QK = sum_QK * shrink_Q[:, None] + _dot(drop(weights_QM), value_MK)
        return sum_QK, most_Q, total_Q * shrink_Q + weights_QM.sum(1)

    zeros_Q = jnp.zeros(settings.block, jnp.float32)
    start = jnp.zeros(query_QK.shape, jnp.float32), zeros_Q - jnp.inf, zeros_Q
    sum_QK, most_Q, total_Q = jax.lax.fori_loop(*_reach(settings, inputs, own, "left"), add, start)
    output[...] = (sum_QK / total_Q[:, None]).astype(output.dtype)
    log_total[...] = most_Q + jnp.log(total_Q)


def _query_kernel(settings: _Settings, own: Array, inputs: _Inputs, *references: Any) -> None:
    *saved, for_query = references

    def add(other: Array, sum_QK: Array) -> Array:
        _, for_scores_QM = _gradients(settings, inputs, saved, own, other)
        return sum_QK + _dot(for_scores_QM, _block(settings, inputs.key, other))

    start = jnp.zeros(for_query.shape, jnp.float32)
    sum_QK = jax.lax.fori_loop(*_reach(settings, inputs, own, "left"), add, start)
    for_query[...] = sum_QK.astype(for_query.dtype)


def _key_kernel(settings: _Settings, own: Array, inputs: _Inputs, *references: Any) -> None:
    *saved, for_key, for_value = references

    def add(other: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        weights_QM, for_scores_QM = _gradients(settings, inputs, saved, other, own)
        query_QK, cotangent_QK = (_block(settings, x, other) for x in (inputs.query, saved[0]))
        return sums[0] + _dot(for_scores_QM.T, query_QK), sums[1] + _dot(weights_QM.T, cotangent_QK)

    start = jnp.zeros(for_key.shape, jnp.float32)
    sums = jax.lax.fori_loop(*_reach(settings, inputs, own, "right"), add, (start, start))
    for_key[...], for_value[...] = (x.astype(for_key.dtype) for x in sums)


def _gradients(
    settings: _Settings, inputs: _Inputs, saved: list[Any], queries: Array, keys: Array
) -> tuple[Array, Array]:
    """A block's weights after dropout, and the gradient for its products of queries and keys."""
    query_QK, cotangent_QK, log_total_Q, mean_Q = (
        _block(settings, x, queries) for x in (inputs.query, *saved)
    )
    key_MK, value_MK = (_block(settings, x, keys) for x in (inputs.key, inputs.value))
    scores_QM, drop = _scores(settings, inputs, query_QK, key_MK, queries, keys)
    weights_QM = jnp.exp(scores_QM - log_total_Q[:, None])
    for_scores_QM = weights_QM * (drop(_dot(cotangent_QK, value_MK.T)) - mean_Q[:, None])
    return drop(weights_QM), for_scores_QM * key_MK.shape[1] ** -0.5


def _scores(
    settings: _Settings,
    inputs: _Inputs,
    query_QK: Array,
    key_MK: Array,
    queries: Array,
    keys: Array,
) -> tuple[Array, Callable[[Array], Array]]:
    """A block's masked scores, and its dropout. `queries` and `keys` are numbers of blocks."""

    def crossed(for_queries: Any, for_keys: Any) -> tuple[Array, Array]:
        return _block(settings, for_queries, queries)[:, None], _block(settings, for_keys, keys)[
            None
        ]

    visible_QM = jnp.equal(*crossed(inputs.ids, inputs.ids))
    if settings.direction != "both":
        steps = jnp.arange(settings.block)
        ahead_QM = (keys - queries) * settings.block + steps[None] - steps[:, None]
        visible_QM &= ahead_QM <= 0 if settings.direction == "left" else ahead_QM >= 0
    scores_QM = jnp.where(visible_QM, _dot(query_QK, key_MK.T) * key_MK.shape[1] ** -0.5, -1e30)
    if not settings.rate:
        return scores_QM, lambda x: x
    hashes = crossed(inputs.query_hash, inputs.key_hash)
    return scores_QM, lambda x: dropped(x, *hashes, settings.rate)


def _reach(settings: _Settings, inputs: _Inputs, own: Array, back: Direction) -> tuple[Any, Any]:
    """The blocks that one can meet. With the direction `back`, they are those up to itself."""
    count = inputs.ids.shape[0] // settings.block
    if settings.direction == "both":
        return 0, count
    return (0, own + 1) if settings.direction == back else (own, count)


def _block(settings: _Settings, reference: Any, number: Array) -> Array:
    return reference[jax.ds(number * settings.block, settings.block)]


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)
