"""The transformer's parts: embeddings, attention, the feed-forward block, and a layer.

A name's suffix gives its array's shape: R rows, L positions in a row, M key positions, D hidden
features, F feed-forward features, H heads, K features of a head, V vocabulary, S data-parallel
shards, T marks in a shard (the positions that a head reads).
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
from bertjax.kernels.attention import AttentionSpec
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import (
    Noise,
    attention_hashes,
    drop_attention,
    drop_features,
    feature_hashes,
)
from bertjax.kernels.matrices import Matrix, multiply
from bertjax.kernels.norm import Branch, Norm, add, normalize
from bertjax.kernels.rotary import Rotation, norm_and_rotate
from bertjax.models.cache import LayerCache, append

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu's exact form goes through erfc, which costs several times as much as erf.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5))),
    "gelu-tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu-squared": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}


def activate(model: ModelConfig, x: Array) -> Array:
    """Applies the model's activation, in float32."""
    return ACTIVATIONS[model.activation](x.astype(jnp.float32)).astype(x.dtype)


def initializer(
    model: ModelConfig, residual: bool = False, std: float | None = None
) -> nn.initializers.Initializer:
    """Returns the weights' initializer. `residual` is for the last matrix of a branch."""
    std = std or model.init_std
    if residual and model.zero_outputs:
        return nn.initializers.zeros
    if residual and model.scale_residual_init:
        std /= math.sqrt(2 * model.layers)
    normal = model.init == "normal"
    return nn.initializers.normal(std) if normal else nn.initializers.truncated_normal(std)


class Dense(nn.Module):
    """Holds a dense layer's kernel and bias. The caller applies them, so it can fuse the bias with
    what follows, or join several layers in one product. With no biases the bias is a constant
    zero, which the compiler drops."""

    model: ModelConfig
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    residual: bool = False

    @nn.compact
    def __call__(self) -> tuple[Array | Matrix, Array]:
        kernel: Array | Matrix | None = self.get_variable("params", "kernel")
        if not isinstance(kernel, Matrix):
            init = initializer(self.model, self.residual)
            kernel = self.param("kernel", init, self.inputs + self.outputs, jnp.float32)
        if not self.model.biases:
            return kernel, jnp.zeros(self.outputs, jnp.float32)
        return kernel, self.param("bias", nn.initializers.zeros, self.outputs, jnp.float32)


def product(backend: Backend, x: Array, kernel: Array | Matrix, axes: int = 1) -> Array:
    """Contracts the last `axes` axes of `x` with the kernel's first."""
    if isinstance(kernel, Matrix):
        return multiply(x, kernel, backend.one_cpu)
    numbers = ((tuple(range(x.ndim - axes, x.ndim)), tuple(range(axes))), ((), ()))
    return backend.dot(x.astype(backend.dtype), kernel.astype(backend.dtype), numbers)


def biased(backend: Backend, x: Array, bias: Array) -> Array:
    return (x + bias.astype(backend.dtype)).astype(backend.dtype)


def dense(model: ModelConfig, backend: Backend, x: Array, features: int, name: str) -> Array:
    """Creates and applies a dense layer, inside a compact module."""
    kernel, bias = Dense(model, x.shape[-1:], (features,), name=name)()
    return biased(backend, product(backend, x, kernel), bias)


class LayerNorm(nn.Module):
    """Holds a norm's scale and bias, for a kernel to apply. One that it lacks is a constant."""

    model: ModelConfig

    @nn.compact
    def __call__(self) -> Norm:
        model, shape = self.model, (self.model.hidden,)
        scale_D, bias_D = jnp.ones(shape, jnp.float32), jnp.zeros(shape, jnp.float32)
        if model.norm_gain:
            scale_D = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        if model.biases and model.norm_kind == "layer":
            bias_D = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        return Norm(scale_D, bias_D, model.norm_epsilon, model.norm_kind)


def layer_norm(model: ModelConfig, backend: Backend, x: Array, name: str) -> Array:
    """Creates and applies a layer norm, inside a compact module."""
    return normalize(x, LayerNorm(model, name=name)(), backend.dtype)


class Stream(NamedTuple):
    """The residual stream, with a pending branch to add and a pending norm to apply.

    Both wait until the stream is read, so that one fused kernel can do them in one pass.
    """

    x_RLD: Array
    branch: Branch | None = None
    norm: Norm | None = None

    def value(self, backend: Backend) -> Array:
        """Returns the stream with its pending branch added and its pending norm applied."""
        if self.norm is None:
            return add(self.x_RLD, self.branch)
        return backend.add_norm(*self, backend.dtype, None)[1]

    def fork(self, backend: Backend, pre_norm: Norm | None) -> tuple[Array, Array]:
        """Returns the stream's value, and the input of a branch that starts here."""
        if pre_norm:
            return backend.add_norm(self.x_RLD, self.branch, pre_norm, backend.dtype, "sum")
        if self.norm:
            return backend.add_norm(*self, backend.dtype, "normed")
        return (self.value(backend),) * 2


class Embeddings(nn.Module):
    """The sum of the token, position and token-type embeddings, then any norm, and dropout."""

    model: ModelConfig
    backend: Backend

    @nn.compact
    def __call__(
        self, tokens_RL: Array, positions_RL: Array, types_RL: Array, noise: Noise | None
    ) -> Array:
        model, place = self.model, self.backend.place
        init = initializer(model, std=model.embedding_std)

        def table(name: str, rows: int | None, init: Callable[..., Array] = init) -> Array:
            return place(self.param(name, init, (rows, model.hidden), jnp.float32), "whole")

        # Unlike indexing, which clamps, take gives NaN for an index past the table.
        x_RLD = jnp.take(table("tokens", model.vocab_size), tokens_RL, 0)
        if model.positions == "learned":
            rows = model.first_position + model.max_positions
            start = self._sinusoids if model.position_init == "sinusoid" else init
            x_RLD += jnp.take(
                table("positions", rows, start), positions_RL + model.first_position, 0
            )
        if not model.tied_head:
            # The untied head is stored beside the table that it replaces. `vocabulary_of` reads it.
            start = nn.initializers.zeros if model.zero_outputs else initializer(model)
            self.param("output", start, (model.vocab_size, model.hidden), jnp.float32)
        if model.token_types:
            # With so few rows, a gather's gradient is a contended scatter. A select's is a sum.
            chosen_RLT1 = (types_RL[..., None] == jnp.arange(model.token_types))[..., None]
            x_RLD += jnp.where(chosen_RLT1, table("types", model.token_types), 0).sum(-2)
        x_RLD = place(x_RLD, "hidden")
        if model.embedding_norm:
            x_RLD = Stream(x_RLD, norm=LayerNorm(model, name="norm")()).value(self.backend)
        return drop_features(x_RLD.astype(self.backend.dtype), noise, 0, model.dropout)

    def _sinusoids(self, key: Array, shape: tuple[int, int], dtype: jnp.dtype) -> Array:
        position, feature = jnp.indices(shape)
        angle = position / (2 * shape[0]) ** (feature // 2 * 2 / shape[1])
        wave = jnp.where(feature % 2, jnp.cos(angle), jnp.sin(angle))
        std = self.model.embedding_std or self.model.init_std
        return (math.sqrt(2) * std * wave).astype(dtype)


class Context(NamedTuple):
    """What every layer needs to know about the rows."""

    sequence_ids_RL: Array
    key_ids_RM: Array
    """The keys' sequence ids: the same ids, or with a cache those of every cached token."""
    cache_filled: Array | int
    global_rotation: Rotation | None
    local_rotation: Rotation | None
    slots_ST: Array | None = None
    """If given, the layer's output is computed only at these slots."""

    def narrow(self, x_RL: Array) -> Array:
        """Gathers the values at `slots_ST`, or returns them all if there are no slots."""
        return x_RL if self.slots_ST is None else at_slots(x_RL, self.slots_ST)


def at_slots(x_RL: Array, slots_ST: Array) -> Array:
    """Gathers [R, L, ...] into [S, T, ...]. A slot is row * L + position, within its shard."""
    by_shard = x_RL.reshape(len(slots_ST), -1, *x_RL.shape[2:])
    return jax.vmap(lambda x, slots: x[slots])(by_shard, slots_ST)


class Attention(nn.Module):
    """Multi-head self-attention.

    Returns the output projection with its bias not yet added, the attention weights if
    `keep_weights`, and the updated cache.
    """

    model: ModelConfig
    backend: Backend
    spec: AttentionSpec
    keep_weights: bool

    @nn.compact
    def __call__(
        self, x_RLD: Array, context: Context, noise: Noise | None, cache: LayerCache | None
    ) -> tuple[tuple[Array, Array], Array | None, LayerCache | None]:
        model, backend, spec = self.model, self.backend, self.spec
        ids_RL, key_ids_RM, filled, *_ = context
        by_head, hidden = (model.heads, model.head_size), (model.hidden,)
        parts = [Dense(model, hidden, by_head, name=name)() for name in ("query", "key", "value")]
        has_past = key_ids_RM.shape != ids_RL.shape
        rotation = context.global_rotation if spec.window is None else context.local_rotation
        epsilon = model.norm_epsilon if model.qk_norm else None
        kernels = [kernel for kernel, _ in parts if not isinstance(kernel, Matrix)]
        if has_past or not kernels:
            # Joining the weights at each step of decoding would cost more than the products.
            apart = [biased(backend, product(backend, x_RLD, w), b) for w, b in parts]
            query, key, value = (backend.place(x, "heads") for x in apart)
            if rotation or epsilon:
                query, key = (norm_and_rotate(x, rotation, epsilon) for x in (query, key))
            qkv_RL3HK = jnp.stack([query, key, value], 2)
        else:
            kernel_D3HK = jnp.stack([kernel.astype(backend.dtype) for kernel in kernels], 1)
            bias_3HK = jnp.stack([bias for _, bias in parts])
            # A GPU's product can add a bias only along one axis. That axis cannot be sharded.
            shape = bias_3HK.shape if backend.shares_heads else (-1,)
            qkv = product(backend, x_RLD, kernel_D3HK.reshape(model.hidden, *shape))
            qkv = biased(backend, qkv, bias_3HK.reshape(shape))
            qkv_RL3HK = backend.place(qkv.reshape(*ids_RL.shape, *bias_3HK.shape), "qkv")
            if rotation or epsilon:
                qkv_RL3HK = backend.place(backend.rotate(qkv_RL3HK, rotation, epsilon), "qkv")
            query, key, value = jnp.unstack(qkv_RL3HK, axis=2)
        if cache is not None:
            cache = LayerCache(
                *(
                    backend.place(append(old, new.swapaxes(1, 2), filled, 2), "cache")
                    for old, new in zip(cache, (key, value), strict=True)
                )
            )
            key, value = (stored.swapaxes(1, 2) for stored in cache)

        hashes, weights_RHLM = attention_hashes(noise, model.heads, spec.dropout), None
        if self.keep_weights:
            mask_R1LM = attention.visible(ids_RL, key_ids_RM, spec, filled)
            weights_RHLM = attention.attention_weights(query, key, mask_R1LM)
            dropped_RHLM = drop_attention(weights_RHLM, hashes, spec.dropout)
            mixed_RLHK = attention.weighted_values(dropped_RHLM, value)
        elif has_past:
            mixed_RLHK = attention.cached(
                query, key, value, ids_RL, key_ids_RM, spec, filled, backend.one_cpu
            )
        else:
            mixed_RLHK = backend.attention(qkv_RL3HK, ids_RL, hashes, spec)
        kernel, bias = Dense(model, by_head, hidden, residual=True, name="output")()
        x_RLD = product(backend, backend.place(context.narrow(mixed_RLHK), "heads"), kernel, 2)
        return (x_RLD, bias), weights_RHLM, cache


class FeedForward(nn.Module):
    """The MLP, gated or plain. Returns the output projection with its bias not yet added."""

    model: ModelConfig
    backend: Backend

    @nn.compact
    def __call__(self, x_RLD: Array) -> tuple[Array, Array]:
        model, backend = self.model, self.backend
        hidden, wide = (model.hidden,), (model.feed_forward_size,)
        names = ("gate", "up") if model.gated else ("up",)
        projections = [Dense(model, hidden, wide, name=name)() for name in names]
        down_FD, down_bias_D = Dense(model, wide, hidden, residual=True, name="down")()

        def activated(*products: tuple[Array, Array]) -> Array:
            first_RLF, *others = (biased(backend, *each) for each in products)
            return math.prod(others, start=activate(model, first_RLF))

        if not (backend.scan or backend.remat):
            # Recomputing the float32 intermediates is quicker than storing them.
            activated = jax.checkpoint(activated)
        x_RLF = activated(
            *((backend.place(product(backend, x_RLD, w), "features"), b) for w, b in projections)
        )
        return product(backend, x_RLF, down_FD), down_bias_D


class Layer(nn.Module):
    """One transformer block: attention, then feed-forward, each with a residual and a norm."""

    model: ModelConfig
    backend: Backend
    spec: AttentionSpec
    keep_weights: bool = False
    has_attention_norm: bool = True

    @nn.compact
    def __call__(
        self, stream: Stream, context: Context, noise: Noise | None, cache: LayerCache | None
    ) -> tuple[Stream, Array | None, LayerCache | None]:
        model, backend = self.model, self.backend
        pre_norm, narrow_noise = model.norm == "pre", jax.tree.map(context.narrow, noise)

        def joined(
            x_RLD: Array, output: tuple[Array, Array], norm: Norm | None, site: int
        ) -> Stream:
            rate = model.dropout if site == 2 or model.attention_output_dropout else 0.0
            hashes = feature_hashes(narrow_noise, site, model.hidden, rate)
            branch = Branch(backend.place(output[0], "hidden"), output[1], hashes, rate)
            return Stream(backend.place(x_RLD, "hidden"), branch, None if pre_norm else norm)

        norm = LayerNorm(model, name="attention_norm")() if self.has_attention_norm else None
        x_RLD, input_RLD = stream.fork(backend, norm if pre_norm else None)
        attend = Attention(model, backend, self.spec, self.keep_weights, name="attention")
        output, weights, cache = attend(input_RLD, context, noise, cache)
        stream = joined(context.narrow(x_RLD), output, norm, 1)

        norm = LayerNorm(model, name="feed_forward_norm")()
        x_RLD, input_RLD = stream.fork(backend, norm if pre_norm else None)
        stream = joined(x_RLD, FeedForward(model, backend, name="feed_forward")(input_RLD), norm, 2)
        if backend.scan or backend.remat:
            # Both store each layer's input for the backward pass, and one array is smallest.
            stream = Stream(stream.value(backend))
        return stream, weights, cache
