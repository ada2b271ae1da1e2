"""The loss over the vocabulary on a CPU, a few positions at a time, so the logits are never whole.

Each position's weight in the loss is known in advance. So a chunk's gradients are computed while
its logits are at hand, and no product is computed twice. P is the positions in a chunk.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from bertjax.kernels import cross_entropy
from bertjax.kernels.backend import Backend, cpu_dot
from bertjax.kernels.cross_entropy import Vocabulary
from bertjax.kernels.matrices import by_rows

CHUNK_LOGITS, LEAST_POSITIONS = 2**22, 512
"""A chunk's size. Each chunk adds to the whole table's gradient, so a small one is slow."""


class Scores(NamedTuple):
    total: Array
    """The weighted sum of the positions' losses."""
    nats_RL: Array
    likeliest_RL: Array
    """The token with the highest logit."""


class _Inputs(NamedTuple):
    features_ND: Array
    table_VD: Array
    bias_V: Array | None
    labels_N: Array


def scores(
    features_RLD: Array,
    vocabulary: Vocabulary,
    labels_RL: Array,
    weights_RL: Array,
    backend: Backend,
) -> Scores:
    """Returns the loss and the predictions, in chunks if the backend allows and they are many."""
    table_VD, bias_V, cap = vocabulary
    if not backend.chunks_loss or labels_RL.size * len(table_VD) <= CHUNK_LOGITS:
        likeliest_RL = cross_entropy.vocabulary_logits(features_RLD, vocabulary, backend).argmax(-1)
        nats_RL = cross_entropy.vocabulary_loss(features_RLD, vocabulary, labels_RL, backend)
        return Scores(jnp.sum(nats_RL * weights_RL), nats_RL, likeliest_RL)
    features_ND = features_RLD.reshape(labels_RL.size, -1).astype(backend.dtype)
    inputs = _Inputs(features_ND, table_VD, bias_V, labels_RL.ravel())
    total, *each = _chunked(cap, inputs, weights_RL.ravel().astype(jnp.float32))
    return Scores(total, *(x.reshape(labels_RL.shape) for x in each))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(cap: float | None, inputs: _Inputs, weights_N: Array) -> Scores:
    # The compiler drops the gradients, which nothing reads here.
    return _over_chunks(cap, inputs, weights_N)[0]


def _forward(cap: float | None, *arguments: Any) -> tuple[Scores, Any]:
    inputs, weights_N = custom_vjp_primal_tree_values(arguments)
    found, gradients = _over_chunks(cap, inputs, weights_N)
    return found, (inputs, found.nats_RL, gradients)


def _backward(cap: float | None, saved: Any, cotangents: Scores) -> tuple[_Inputs, Array]:
    inputs, nats_N, gradients = saved
    scale = 0.0 if isinstance(cotangents.total, SymbolicZero) else cotangents.total
    gradients = jax.tree.map(lambda x: x * scale, gradients)
    if not isinstance(cotangents.nats_RL, SymbolicZero):
        # A loss that weighs the positions in a second way takes a second pass.
        more = _over_chunks(cap, inputs, cotangents.nats_RL)[1]
        gradients = jax.tree.map(jnp.add, gradients, more)
    for_features, for_table, for_bias = gradients
    for_features = for_features.astype(inputs.features_ND.dtype)
    return _Inputs(for_features, for_table, for_bias, None), nats_N * scale  # type: ignore[arg-type]


_chunked.defvjp(_forward, _backward, symbolic_zeros=True)


def _over_chunks(cap: float | None, inputs: _Inputs, weights_N: Array) -> tuple[Scores, Any]:
    """Returns the scores, and their total's gradients for the features, the table and the bias."""
    features_ND, _, bias_V, labels_N = inputs
    table_VD = cross_entropy.output_table(Vocabulary(inputs.table_VD, None, cap), features_ND.dtype)
    positions = len(labels_N)
    count = -(-positions // max(LEAST_POSITIONS, CHUNK_LOGITS // len(table_VD)))

    def split(x_N: Array) -> Array:
        padding = [(0, -positions % count)] + [(0, 0)] * (x_N.ndim - 1)
        return jnp.pad(x_N, padding).reshape(count, -1, *x_N.shape[1:])

    def add(sums: Any, chunk: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        shared, own = _chunk(Vocabulary(table_VD, bias_V, cap), *chunk)
        return jax.tree.map(jnp.add, sums, shared), own

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (table_VD.T, bias_V))
    chunks = jax.tree.map(split, (features_ND, labels_N, weights_N))
    (for_table_DV, for_bias_V), own = jax.lax.scan(add, zeros, chunks)
    nats_N, likeliest_N, for_features_ND = (jax.lax.collapse(x, 0, 2)[:positions] for x in own)
    found = Scores(jnp.sum(nats_N * weights_N), nats_N, likeliest_N)
    return found, (for_features_ND, for_table_DV.T, for_bias_V)


def _chunk(vocabulary: Vocabulary, features_PD: Array, labels_P: Array, weights_P: Array) -> Any:
    """Returns what a chunk adds to the table's and the bias's gradients, and each position's loss,
    likeliest token and gradient."""
    table_VD, bias_V, cap = vocabulary
    logits_PV = cross_entropy.float32_logits(features_PD, vocabulary)
    labelled = jnp.arange(len(labels_P)), labels_P
    top_P = logits_PV.max(-1)
    odds_PV = jnp.exp(logits_PV - top_P[:, None])
    total_P = odds_PV.sum(-1)
    nats_P = top_P + jnp.log(total_P) - logits_PV[labelled]
    # The logits' gradient is this times `factor_P`, which is applied to the small arrays instead.
    unscaled_PV, factor_P = odds_PV.at[labelled].add(-total_P), weights_P / total_P
    if cap:
        unscaled_PV *= 1 - jnp.square(logits_PV / cap)
    for_bias_V = None if bias_V is None else factor_P @ unscaled_PV
    unscaled_PV = unscaled_PV.astype(table_VD.dtype)
    scaled_PD = (features_PD * factor_P[:, None]).astype(table_VD.dtype)
    # The features are transposed, in a true copy, so that the far larger logits need not be.
    scaled_DP = by_rows(scaled_PD.T)
    for_table_DV, unscaled_PD = (
        cpu_dot(left, right, (((1,), (0,)), ((), ())))
        for left, right in ((scaled_DP, unscaled_PV), (unscaled_PV, table_VD))
    )
    own = nats_P, logits_PV.argmax(-1), unscaled_PD * factor_P[:, None]
    return (for_table_DV, for_bias_V), own
