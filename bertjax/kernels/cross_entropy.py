"""Logits over the vocabulary, and their cross-entropy: the reference."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bertjax.kernels.backend import Backend

VOCABULARY_MULTIPLE = 128


class Vocabulary(NamedTuple):
    """The output layer."""

    table_VD: Array
    bias_V: Array | None = None
    soft_cap: float | None = None
    """With a cap c, a logit x becomes c * tanh(x / c)."""


def output_table(vocabulary: Vocabulary, dtype: DTypeLike) -> Array:
    """Returns the table in `dtype`, less `centring_shift`.

    Centring shifts all of a position's logits by one constant, which the softmax ignores.
    """
    if not _is_centred(vocabulary, dtype):
        return vocabulary.table_VD.astype(dtype)
    return (vocabulary.table_VD - centring_shift(vocabulary, dtype)).astype(dtype)


def centring_shift(vocabulary: Vocabulary, dtype: DTypeLike) -> Array:
    """Returns the vector that `output_table` subtracts from every row. Adding its product with the
    features restores the true logits."""
    return jax.lax.stop_gradient(vocabulary.table_VD.mean(0)) * _is_centred(vocabulary, dtype)


def _is_centred(vocabulary: Vocabulary, dtype: DTypeLike) -> bool:
    # GPT-2's logits share an offset near -100, which would use up bfloat16's precision. But a cap,
    # unlike the softmax, does not ignore a shift.
    return dtype != jnp.float32 and not vocabulary.soft_cap


def float32_logits(features: Array, vocabulary: Vocabulary) -> Array:
    """Unpadded logits for inference, accumulated in float32. The table is from `output_table`."""
    table_VD = vocabulary.table_VD
    products = jnp.einsum("...d,vd->...v", features, table_VD, preferred_element_type=jnp.float32)
    return with_bias_and_cap(products, vocabulary)


def with_bias_and_cap(logits: Array, vocabulary: Vocabulary) -> Array:
    _, bias_V, cap = vocabulary
    logits = logits if bias_V is None else logits + bias_V
    return cap * jnp.tanh(logits / cap) if cap else logits


def padded_table(vocabulary: Vocabulary, dtype: DTypeLike) -> Array:
    """Returns the output table, padded with zero rows to a multiple of VOCABULARY_MULTIPLE."""
    table_VD = output_table(vocabulary, dtype)
    return jnp.pad(table_VD, ((0, -len(table_VD) % VOCABULARY_MULTIPLE), (0, 0)))


def vocabulary_logits(features_RLD: Array, vocabulary: Vocabulary, backend: Backend) -> Array:
    """Returns logits, up to a constant for each position, padded as in `padded_table`.

    The padding's logits are so low that they have no probability and get no gradient.
    """
    return _finished(_uncapped(features_RLD, vocabulary, backend), vocabulary, backend)


def _uncapped(features_RLD: Array, vocabulary: Vocabulary, backend: Backend) -> Array:
    bias_V, size, dtype = vocabulary.bias_V, len(vocabulary.table_VD), backend.dtype
    table_VD = backend.place(padded_table(vocabulary, dtype), "table")
    padding = len(table_VD) - size
    over_features = (((features_RLD.ndim - 1,), (1,)), ((), ()))
    logits_RLV = backend.dot(features_RLD.astype(dtype), table_VD, over_features)
    if bias_V is not None or padding:
        bias_V = jnp.zeros(size) if bias_V is None else bias_V
        logits_RLV += jnp.pad(bias_V, (0, padding), constant_values=-1e30).astype(dtype)
    return logits_RLV


def _finished(logits_RLV: Array, vocabulary: Vocabulary, backend: Backend) -> Array:
    if not (cap := vocabulary.soft_cap):
        return backend.place(logits_RLV.astype(backend.dtype), "features")
    # The cap crowds the largest logits together, and bfloat16 would round them to one value.
    capped_RLV = cap * jnp.tanh(logits_RLV.astype(jnp.float32) / cap)
    is_real_V = jnp.arange(logits_RLV.shape[-1]) < len(vocabulary.table_VD)
    return backend.place(jnp.where(is_real_V, capped_RLV, -1e30), "features")


def vocabulary_loss(
    features_RLD: Array, vocabulary: Vocabulary, labels_RL: Array, backend: Backend
) -> Array:
    """Returns each position's loss in nats, using the backend's kernel if there is one."""
    return (backend.vocabulary_loss or reference)(features_RLD, vocabulary, labels_RL, backend)


def reference(
    features_RLD: Array, vocabulary: Vocabulary, labels_RL: Array, backend: Backend
) -> Array:
    def loss(logits_RLV: Array) -> Array:
        return cross_entropy(_finished(logits_RLV, vocabulary, backend), labels_RL)

    logits_RLV = _uncapped(features_RLD, vocabulary, backend)
    # Recomputing the cap is quicker than storing float32 copies of the logits.
    recomputes = vocabulary.soft_cap and logits_RLV.dtype != jnp.float32
    return (jax.checkpoint(loss) if recomputes else loss)(logits_RLV)


@jax.custom_vjp
def cross_entropy(logits_RLV: Array, labels_RL: Array) -> Array:
    """Returns each position's loss in float32, saving no float32 logits for the backward pass."""
    return _forward(logits_RLV, labels_RL)[0]


def _forward(logits_RLV: Array, labels_RL: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    log_total_RL = jax.nn.logsumexp(logits_RLV.astype(jnp.float32), axis=-1)
    label_RL = jnp.take_along_axis(logits_RLV, labels_RL[..., None], axis=-1)[..., 0]
    return log_total_RL - label_RL, (logits_RLV, labels_RL, log_total_RL)


def _backward(saved: tuple[Array, Array, Array], cotangent_RL: Array) -> tuple[Array, None]:
    logits_RLV, labels_RL, log_total_RL = saved
    probability_RLV = jnp.exp(logits_RLV.astype(jnp.float32) - log_total_RL[..., None])
    is_label_RLV = jnp.arange(logits_RLV.shape[-1]) == labels_RL[..., None]
    gradient_RLV = (probability_RLV - is_label_RLV) * cotangent_RL[..., None]
    return gradient_RLV.astype(logits_RLV.dtype), None


cross_entropy.defvjp(_forward, _backward)
