"""Cross-entropy over a vocabulary, which reads the logits once and writes their gradient over them.

The kernel runs in the forward pass, before the cotangent is known. The cotangent is one number for
each position, so the backward pass applies it to the features and their gradient, not the logits.
In a kernel, T is a tile's positions and C a chunk of the vocabulary.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from bertjax.kernels import cross_entropy as plain
from bertjax.kernels.backend import Backend, Spread
from bertjax.kernels.cross_entropy import Vocabulary
from bertjax.kernels.triton.launch import launch

CHUNK, WARPS = 2048, 16
HELD_CHUNKS = 25
"""A position's logits stay in registers, up to this many chunks: all of GPT-2's. The rest of a
larger vocabulary is read a second time, just after the first."""
INTERPRETED_TILE = 2**17
"""A large tile, since the interpreter's time grows with the number of tiles, not their size."""


@dataclass(frozen=True)
class Settings:
    positions: int
    size: int
    padded_size: int
    tile: int
    chunk: int
    chunks: int
    held: int
    bias: bool
    soft_cap: float
    """The logits' soft cap, or 0 for none."""


class _Call(NamedTuple):
    backend: Backend
    soft_cap: float | None
    capability: int | None
    spread: Spread


def vocabulary_loss(
    features_RLD: Array,
    vocabulary: Vocabulary,
    labels_RL: Array,
    backend: Backend,
    *,
    capability: int | None,
    spread: Spread,
) -> Array:
    table_VD, bias_V, soft_cap = vocabulary
    call = _Call(backend, soft_cap, capability, spread)
    return _loss(call, features_RLD.astype(backend.dtype), table_VD, bias_V, labels_RL)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(call: _Call, features: Array, table: Array, bias: Array | None, labels: Array) -> Array:
    # With no gradient to write, the reference's logits are the ones that accuracy reads too.
    return plain.reference(features, Vocabulary(table, bias, call.soft_cap), labels, call.backend)


def _forward(
    call: _Call, features_RLD: Array, table_VD: Array, bias_V: Array | None, labels_RL: Array
) -> tuple[Array, Any]:
    backend, vocabulary = call.backend, Vocabulary(table_VD, bias_V, call.soft_cap)
    # The kernel needs a position's whole vocabulary, so the tensor axis splits positions.
    padded_VD = backend.place(plain.padded_table(vocabulary, backend.dtype), "whole")
    features_RLD = backend.place(features_RLD, "by position")
    logits_RLV = _product("rld,vd->rlv", features_RLD, padded_VD, backend.dtype)
    local = functools.partial(_overwrite, call, len(table_VD))
    spread = call.spread(local, ["by position", "by position", "whole"], "by position")
    gradient_RLV, nats_RL = spread(logits_RLV, labels_RL, bias_V)
    return nats_RL, (gradient_RLV, features_RLD, padded_VD, table_VD, bias_V)


def _backward(call: _Call, saved: Any, cotangent_RL: Array) -> tuple[Any, ...]:
    gradient_RLV, features_RLD, padded_VD, table_VD, bias_V = saved
    size, dtype, weight_RL1 = len(table_VD), features_RLD.dtype, cotangent_RL[..., None]
    for_features = _product("rlv,vd->rld", gradient_RLV, padded_VD, dtype) * weight_RL1
    weighted_RLD = (features_RLD * weight_RL1).astype(dtype)
    for_table = _product("rlv,rld->vd", gradient_RLV, weighted_RLD, dtype)[:size]
    for_bias = None if bias_V is None else (gradient_RLV * weight_RL1).sum((0, 1))[:size]
    return for_features.astype(dtype), for_table.astype(table_VD.dtype), for_bias, None


_loss.defvjp(_forward, _backward)


def _product(subscripts: str, left: Array, right: Array, dtype: Any) -> Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=dtype)


def _overwrite(
    call: _Call, size: int, logits_RLV: Array, labels_RL: Array, bias_V: Array | None
) -> list[Array]:
    positions, padded_size = math.prod(labels_RL.shape), logits_RLV.shape[-1]
    chunk = min(CHUNK, triton.next_power_of_2(padded_size))
    chunks = triton.cdiv(padded_size, chunk)
    settings = Settings(
        positions=positions,
        size=size,
        padded_size=padded_size,
        tile=(CHUNK if call.capability else INTERPRETED_TILE) // chunk,
        chunk=chunk,
        chunks=chunks,
        held=min(chunks, HELD_CHUNKS),
        bias=bias_V is not None,
        soft_cap=call.soft_cap or 0.0,
    )
    bias_V = jnp.zeros(1) if bias_V is None else jnp.pad(bias_V, (0, padded_size - size))
    return launch(
        cross_entropy,
        [logits_RLV, labels_RL.astype(jnp.int32), bias_V],
        [logits_RLV, jax.ShapeDtypeStruct(labels_RL.shape, jnp.float32)],
        settings,
        programs=triton.cdiv(positions, settings.tile),
        capability=call.capability,
        warps=WARPS,
        in_place=True,
    )


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    bias: tl.tensor,
    gradients: tl.tensor,
    nats: tl.tensor,
    S: tl.constexpr,
) -> None:
    position_T = tl.program_id(0) * S.tile + tl.arange(0, S.tile)
    real_T, start_T = position_T < S.positions, position_T.to(tl.int64) * S.padded_size
    label_T = tl.load(labels + position_T, real_T, 0)
    known_T = real_T & (label_T >= 0) & (label_T < S.size)
    wanted_T = tl.where(known_T, _read(logits + start_T, bias, label_T, known_T, S), float("nan"))
    logits, gradients = logits + start_T[:, None], gradients + start_T[:, None]
    real_T1, label_T1 = real_T[:, None], label_T[:, None]

    held = ()  # type: tuple[tl.tensor, ...]
    most_TC = tl.full([S.tile, S.chunk], -float("inf"), tl.float32)
    for number in tl.static_range(S.held):
        held += (_read_chunk(logits, bias, number, real_T1, S),)
        most_TC = tl.maximum(most_TC, held[number])
    most_T = tl.max(most_TC, 1)
    total_TC = tl.zeros([S.tile, S.chunk], tl.float32)
    for number in tl.static_range(S.held):
        total_TC += tl.exp(held[number] - most_T[:, None])
    total_T = tl.sum(total_TC, 1)
    for later in range(S.held, S.chunks):
        x_TC = _read_chunk(logits, bias, later, real_T1, S)
        new_most_T = tl.maximum(most_T, tl.max(x_TC, 1))
        total_T *= tl.exp(most_T - new_most_T)
        total_T += tl.sum(tl.exp(x_TC - new_most_T[:, None]), 1)
        most_T = new_most_T
    log_total_T = most_T + tl.log(total_T)
    tl.store(nats + position_T, log_total_T - wanted_T, real_T)
    log_total_T1 = log_total_T[:, None]

    # The label's logit must have been read before another thread writes over it.
    tl.debug_barrier()
    for number in tl.static_range(S.held):
        _write_chunk(gradients, held[number], number, log_total_T1, label_T1, real_T1, S)
    for later in range(S.held, S.chunks):
        x_TC = _read_chunk(logits, bias, later, real_T1, S)
        _write_chunk(gradients, x_TC, later, log_total_T1, label_T1, real_T1, S)


@triton.jit
def _read(
    logits: tl.tensor, bias: tl.tensor, pieces: tl.tensor, inside: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Logits in float32, after the bias and the cap."""
    x = tl.load(logits + pieces, inside, 0.0).to(tl.float32)
    if S.bias:
        x += tl.load(bias + pieces, (pieces >= 0) & (pieces < S.padded_size), 0.0)
    if S.soft_cap > 0:
        x = S.soft_cap - 2 * S.soft_cap / (1 + tl.exp(x * (2 / S.soft_cap)))
    return x


@triton.jit
def _read_chunk(
    logits: tl.tensor, bias: tl.tensor, number: tl.tensor, real_T1: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    piece_1C = number * S.chunk + tl.arange(0, S.chunk)[None, :]
    x_TC = _read(logits, bias, piece_1C, real_T1 & (piece_1C < S.padded_size), S)
    return tl.where(piece_1C < S.size, x_TC, -1e30)


@triton.jit
def _write_chunk(
    gradients: tl.tensor,
    x_TC: tl.tensor,
    number: tl.tensor,
    log_total_T1: tl.tensor,
    label_T1: tl.tensor,
    real_T1: tl.tensor,
    S: tl.constexpr,
) -> None:
    piece_1C = number * S.chunk + tl.arange(0, S.chunk)[None, :]
    gradient_TC = tl.exp(x_TC - log_total_T1) - tl.where(piece_1C == label_T1, 1.0, 0.0)
    if S.soft_cap > 0:
        tanh_TC = tl.maximum(x_TC * (1 / S.soft_cap), -1.0)  # Padding is far below the cap.
        gradient_TC *= 1 - tanh_TC * tanh_TC
    inside_TC = real_T1 & (piece_1C < S.padded_size)
    tl.store(gradients + piece_1C, gradient_TC.to(gradients.dtype.element_ty), inside_TC)
