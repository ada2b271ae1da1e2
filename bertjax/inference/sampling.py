"""Chooses the next token on the device. Every setting is an array, so none recompiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bertjax.config import Sampling

# Below this, dividing by the temperature could overflow, and would give the greedy choice anyway.
COLDEST = 1e-6


class Controls(NamedTuple):
    temperature: ArrayLike
    top_k: ArrayLike
    """0 for no limit."""
    top_p: ArrayLike
    repetition_penalty: ArrayLike

    @staticmethod
    def of(sampling: Sampling) -> "Controls":
        values = (
            sampling.temperature,
            sampling.top_k or 0,
            sampling.top_p,
            sampling.repetition_penalty,
        )
        return Controls(*(np.float32(min(value, 1e30)) for value in values))


def choose(logits_RV: Array, seen_RV: Array, keys_R: Array, controls: Controls) -> Array:
    """As in transformers: the penalty, then the temperature, then top-k, then top-p."""
    temperature, top_k, top_p, penalty = map(jnp.asarray, controls)
    penalised_RV = jnp.where(logits_RV > 0, logits_RV / penalty, logits_RV * penalty)
    logits_RV = jnp.where(seen_RV, penalised_RV, logits_RV)

    def by_count(x_RV: Array) -> Array:
        return _keep_top(x_RV, jnp.ones_like(x_RV), top_k)

    def by_mass(x_RV: Array) -> Array:
        return _keep_top(x_RV, jax.nn.softmax(x_RV), top_p)

    def sample(x_RV: Array) -> Array:
        x_RV = (x_RV - x_RV.max(-1, keepdims=True)) / temperature
        x_RV = jax.lax.cond(top_k > 0, by_count, lambda x: x, x_RV)
        x_RV = jax.lax.cond(top_p < 1, by_mass, lambda x: x, x_RV)
        return jax.vmap(jax.random.categorical)(keys_R, x_RV)

    return jax.lax.cond(temperature > COLDEST, sample, lambda x: x.argmax(-1), logits_RV)


def _keep_top(x_RV: Array, weights_RV: Array, wanted: Array) -> Array:
    """Keeps the fewest of the highest values whose weights add up to `wanted`, and any ties.

    No value is above 0, so the bits of its negation rank it. Finding the cut-off one bit at a time
    is far cheaper than sorting the vocabulary.
    """
    depth_RV = jax.lax.bitcast_convert_type(jnp.abs(x_RV), jnp.int32)

    def refine(step: Array, limit_R1: Array) -> Array:
        trial_R1 = limit_R1 | (1 << (30 - step))
        above_R1 = jnp.where(depth_RV < trial_R1, weights_RV, 0).sum(-1, keepdims=True)
        return jnp.where(above_R1 < wanted, trial_R1, limit_R1)

    limit_R1 = jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(depth_RV[:, :1]))
    return jnp.where((depth_RV <= limit_R1) | (depth_RV == 0), x_RV, -jnp.inf)
