"""The transformer's parts.

R rows, L positions in a row, D hidden features, F feed-forward features, H heads, K features of
a head, V vocabulary.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertjax.config import ModelConfig
from bertjax.kernels import attention
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import Noise, attention_hashes, drop_attention, drop_features
from bertjax.models.cache import LayerCache, append

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu's exact form goes through erfc, which costs several times as much as erf.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5))),
    "gelu-tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def activate(model: ModelConfig, x: Array) -> Array:
    return ACTIVATIONS[model.activation](x.astype(jnp.float32)).astype(x.dtype)


def initializer(model: ModelConfig, residual: bool = False) -> nn.initializers.Initializer:
    std = model.init_std
    if residual and model.scale_residual_init:
        std /= math.sqrt(2 * model.layers)
    normal = model.init == "normal"
    return nn.initializers.normal(std) if normal else nn.initializers.truncated_normal(std)


def dense(
    model: ModelConfig,
    backend: Backend,
    features: int | tuple[int, ...],
    name: str,
    axis: int | tuple[int, ...] = -1,
    residual: bool = False,
) -> Callable[[Array], Array]:
    init = initializer(model, residual)
    layer = nn.DenseGeneral(
        features, axis, dtype=backend.dtype, kernel_init=init, dot_general=backend.dot, name=name
    )
    return lambda x: layer(x).astype(backend.dtype)


def layer_norm(model: ModelConfig, backend: Backend, name: str) -> nn.Module:
    return nn.LayerNorm(model.norm_epsilon, dtype=backend.dtype, name=name)


class Embeddings(nn.Module):
    model: ModelConfig
    backend: Backend

    @nn.compact
    def __call__(
        self, tokens_RL: Array, positions_RL: Array, types_RL: Array, noise: Noise | None
    ) -> Array:
        model, place, init = self.model, self.backend.place, initializer(self.model)

        def table(name: str, rows: int | None, init: Callable[..., Array] = init) -> Array:
            return place(self.param(name, init, (rows, model.hidden), jnp.float32), "whole")

        position_init = self._sinusoids if model.position_init == "sinusoid" else init
        # Unlike indexing, which clamps, take gives NaN for an index past the table.
        x_RLD = jnp.take(table("tokens", model.vocab_size), tokens_RL, 0)
        x_RLD += jnp.take(table("positions", model.max_positions, position_init), positions_RL, 0)
        if model.token_types:
            # With so few rows, a lookup's gradient would be a crowded scatter; this one is a sum.
            chosen_RLT1 = (types_RL[..., None] == jnp.arange(model.token_types))[..., None]
            x_RLD += jnp.where(chosen_RLT1, table("types", model.token_types), 0).sum(-2)
        x_RLD = place(x_RLD, "hidden")
        if model.embedding_norm:
            x_RLD = layer_norm(model, self.backend, "norm")(x_RLD)
        return drop_features(x_RLD.astype(self.backend.dtype), noise, 0, model.dropout)

    def _sinusoids(self, key: Array, shape: tuple[int, int], dtype: jnp.dtype) -> Array:
        position, feature = jnp.indices(shape)
        angle = position / (2 * shape[0]) ** (feature // 2 * 2 / shape[1])
        wave = jnp.where(feature % 2, jnp.cos(angle), jnp.sin(angle))
        return (math.sqrt(2) * self.model.init_std * wave).astype(dtype)


class Context(NamedTuple):
    """What every layer needs to know about the rows."""

    sequence_ids_RL: Array
    mask_R1LM: Array
    cache_filled: Array | int
    slots_ST: Array | None = None
    """If given, the layer's output is wanted only at these places."""

    def narrow(self, x_RL: Array) -> Array:
        return x_RL if self.slots_ST is None else at_slots(x_RL, self.slots_ST)


def at_slots(x_RL: Array, slots_ST: Array) -> Array:
    """[R, L, ...] to [S, T, ...], where each of S shards reads T places in its own rows."""
    by_shard = x_RL.reshape(len(slots_ST), -1, *x_RL.shape[2:])
    return jax.vmap(lambda x, slots: x[slots])(by_shard, slots_ST)


class Attention(nn.Module):
    model: ModelConfig
    backend: Backend
    keep_weights: bool

    @nn.compact
    def __call__(
        self, x_RLD: Array, context: Context, noise: Noise | None, cache: LayerCache | None
    ) -> tuple[Array, Array | None, LayerCache | None]:
        model, backend = self.model, self.backend
        query, key, value = (
            backend.place(
                dense(model, backend, (model.heads, model.head_size), name)(x_RLD), "heads"
            )
            for name in ("query", "key", "value")
        )
        if cache is not None:
            cache = LayerCache(
                *(
                    backend.place(append(old, new.swapaxes(1, 2), context.cache_filled, 2), "cache")
                    for old, new in zip(cache, (key, value), strict=True)
                )
            )
            key, value = (stored.swapaxes(1, 2) for stored in cache)

        hashes = attention_hashes(noise, model.heads, model.attention_dropout)
        weights_RHLM = None
        if backend.fused_attention and not (self.keep_weights or cache):
            # A kernel that has no dropout has no parameter for the hashes.
            given = [context.sequence_ids_RL, *([hashes] if hashes else [])]
            mixed_RLHK = backend.fused_attention(query, key, value, *given)
        else:
            weights_RHLM = attention.attention_weights(query, key, context.mask_R1LM)
            dropped_RHLM = drop_attention(weights_RHLM, hashes, model.attention_dropout)
            mixed_RLHK = attention.weighted_values(dropped_RHLM, value)
        output = dense(model, backend, model.hidden, "output", axis=(-2, -1), residual=True)
        x_RLD = output(backend.place(context.narrow(mixed_RLHK), "heads"))
        return x_RLD, weights_RHLM if self.keep_weights else None, cache


class FeedForward(nn.Module):
    model: ModelConfig
    backend: Backend

    @nn.compact
    def __call__(self, x_RLD: Array) -> Array:
        model, backend = self.model, self.backend
        x_RLF = backend.place(
            dense(model, backend, model.feed_forward_size, "up")(x_RLD), "features"
        )
        return dense(model, backend, model.hidden, "down", residual=True)(activate(model, x_RLF))


class Layer(nn.Module):
    model: ModelConfig
    backend: Backend
    keep_weights: bool = False

    @nn.compact
    def __call__(
        self, x_RLD: Array, context: Context, noise: Noise | None, cache: LayerCache | None
    ) -> tuple[Array, Array | None, LayerCache | None]:
        model, backend, pre_norm = self.model, self.backend, self.model.norm == "pre"

        def add(x_RLD: Array, branch_RLD: Array, norm: nn.Module, site: int) -> Array:
            x_RLD += drop_features(backend.place(branch_RLD, "hidden"), noise, site, model.dropout)
            return x_RLD if pre_norm else norm(x_RLD)

        norm = layer_norm(model, backend, "attention_norm")
        attend = Attention(model, backend, self.keep_weights, name="attention")
        branch_RLD, weights, cache = attend(
            norm(x_RLD) if pre_norm else x_RLD, context, noise, cache
        )
        noise = jax.tree.map(context.narrow, noise)
        x_RLD = add(context.narrow(x_RLD), branch_RLD, norm, 1)

        norm = layer_norm(model, backend, "feed_forward_norm")
        feed = FeedForward(model, backend, name="feed_forward")
        x_RLD = add(x_RLD, feed(norm(x_RLD) if pre_norm else x_RLD), norm, 2)
        return backend.place(x_RLD, "hidden"), weights, cache
