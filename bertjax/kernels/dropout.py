"""Dropout whose mask is a hash of each element's coordinates.

A mask depends on the seed, step, layer and site, the sequence's index in the step, the position
within that sequence, and the feature. It does not depend on where a value lies in an array, so
it is the same under any mesh, packing, accumulation, scan or remat.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)
FIRST, SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * FIRST
    x = (x ^ (x >> 13)) * SECOND
    return x ^ (x >> 16)


def _fold(state: ArrayLike, *coordinates: ArrayLike) -> Array:
    """Mixes coordinates in one at a time, since a flat index would overflow 32 bits."""
    hashed = jnp.asarray(state, jnp.uint32)
    for coordinate in coordinates:
        hashed = _mix((hashed + _GOLDEN) ^ _mix(jnp.asarray(coordinate, jnp.uint32) + _GOLDEN))
    return hashed


def threshold(rate: float) -> int:
    """Returns the least 32-bit hash at which an element is kept."""
    return int(rate * 2**32)


def kept(left: Array, right: Array, rate: float) -> Array:
    """Returns the keep mask from the two halves of each hash. triton/dropout.py must match this."""
    # Both halves are well mixed already, so each element needs only a short final mix.
    bits = (left ^ right) * FIRST
    bits = (bits ^ (bits >> 15)) * SECOND
    return bits >= np.uint32(threshold(rate))


def dropped(x: Array, left: Array, right: Array, rate: float) -> Array:
    return jnp.where(kept(left, right, rate), x / (1 - rate), 0)


class Noise(NamedTuple):
    """Dropout's random state: each token's partial hash, and its position in its sequence."""

    state_RL: Array
    positions_RL: Array

    @staticmethod
    def for_step(
        seed: ArrayLike, step: ArrayLike, sequence_ids_RL: Array, positions_RL: Array
    ) -> "Noise":
        return Noise(_fold(0, seed, step, sequence_ids_RL), positions_RL)

    def at(self, place: ArrayLike) -> "Noise":
        """Independent noise for a layer, or for a site within one."""
        return Noise(_fold(self.state_RL, place), self.positions_RL)


class FeatureHashes(NamedTuple):
    """The two halves of each feature's hash."""

    token_RL: Any
    feature_D: Any


def feature_hashes(noise: Noise | None, site: int, width: int, rate: float) -> FeatureHashes | None:
    """Returns the hashes for dropout on hidden states, or None if dropout is off."""
    if noise is None or not rate:
        return None
    with jax.named_scope("dropout"):
        token_RL = _fold(noise.state_RL, site, noise.positions_RL)
        return FeatureHashes(*_computed_once(token_RL, _fold(1, jnp.arange(width))))


def drop_hashed(x_RLD: Array, hashes: FeatureHashes | None, rate: float) -> Array:
    if hashes is None:
        return x_RLD
    with jax.named_scope("dropout"):
        return dropped(x_RLD, hashes.token_RL[..., None], hashes.feature_D, rate)


def drop_features(x_RLD: Array, noise: Noise | None, site: int, rate: float) -> Array:
    return drop_hashed(x_RLD, feature_hashes(noise, site, x_RLD.shape[-1], rate), rate)


class Hashes(NamedTuple):
    """The two halves of each attention weight's hash."""

    query_RL: Any
    key_RHL: Any


def attention_hashes(noise: Noise | None, heads: int, rate: float) -> Hashes | None:
    """Returns the hashes for dropout on attention weights, or None if dropout is off."""
    if noise is None or not rate:
        return None
    with jax.named_scope("dropout"):
        query_RL = _fold(noise.state_RL, 0, noise.positions_RL)
        key_RHL = _fold(2, jnp.arange(heads)[:, None], noise.positions_RL[:, None])
        return Hashes(*_computed_once(query_RL, key_RHL))


def drop_attention(weights_RHLL: Array, hashes: Hashes | None, rate: float) -> Array:
    if hashes is None:
        return weights_RHLL
    with jax.named_scope("dropout"):
        query_RL, key_RHL = hashes
        return dropped(weights_RHLL, query_RL[:, None, :, None], key_RHL[:, :, None], rate)


def _computed_once(left: Array, right: Array) -> tuple[Array, Array]:
    """Keeps the compiler from repeating these small hashes for each element of the mask."""
    return jax.lax.optimization_barrier((left, right))
