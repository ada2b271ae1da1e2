"""Bias, dropout, residual sum and norm, in one pass over memory each way.

Only the sum is kept for the backward pass, which recomputes its mean and variance, and the
dropout mask from the same hashes. In a kernel, T is a tile's tokens and D the features.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike

from bertjax.kernels.backend import Spread
from bertjax.kernels.dropout import threshold
from bertjax.kernels.norm import Branch, Carry, Norm, carried
from bertjax.kernels.triton.dropout import kept
from bertjax.kernels.triton.launch import launch

TILE = 1024
"""Elements that a program holds at once, unless one token has more."""
INTERPRETED_TILE = 2**15
"""A large tile, since the interpreter's time grows with the number of tiles, not their size."""
PARTIAL_SUMS = 512
"""The most programs in the backward pass. Each writes partial sums for the scale and biases."""


@dataclass(frozen=True)
class Settings:
    tokens: int
    width: int
    padded_width: int
    tile: int
    """Tokens in a tile."""
    tiles: int
    """Tiles that each program handles."""
    stages: int
    epsilon: float
    centred: bool
    branch: bool
    dropout: bool
    threshold: int
    keep_rate: float
    write_sum: bool = False
    carry: str = ""


class _Call(NamedTuple):
    dtype: DTypeLike
    carry: Carry
    capability: int | None
    spread: Spread


def add_norm(
    x_RLD: Array,
    branch: Branch | None,
    norm: Norm,
    dtype: DTypeLike,
    carry: Carry,
    *,
    capability: int | None,
    spread: Spread,
) -> tuple[Array | None, Array]:
    passes_through = carry == "sum" and branch is None
    call = _Call(dtype, None if passes_through else carry, capability, spread)
    with jax.named_scope("norm"):
        carried_RLD, normed_RLD = _add_norm(call, x_RLD, branch, norm)
    return x_RLD if passes_through else carried_RLD, normed_RLD


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_norm(call: _Call, x: Array, branch: Branch | None, norm: Norm) -> tuple[Any, Array]:
    return carried(call.carry, *_run_forward(call, x, branch, norm, call.carry == "sum"))


def _forward(call: _Call, x: Array, branch: Branch | None, norm: Norm) -> tuple[Any, Any]:
    sum_RLD, normed_RLD = _run_forward(call, x, branch, norm, branch is not None)
    # An empty array stands for the product, whose dtype alone the backward pass needs.
    lean = branch and dataclasses.replace(
        branch, product_RLD=jnp.zeros(0, branch.product_RLD.dtype)
    )
    return carried(call.carry, sum_RLD, normed_RLD), (sum_RLD if branch else x, lean, norm)


def _run_forward(
    call: _Call, x: Array, branch: Branch | None, norm: Norm, write_sum: bool
) -> list[Array]:
    def local(x: Array, product: Array | None, token: Array | None, *by_feature: Any) -> Any:
        settings, programs = _settings(call, x, branch, norm, math.inf, write_sum=write_sum)
        outputs = [x if write_sum else _unwritten(x), jax.ShapeDtypeStruct(x.shape, call.dtype)]
        inputs = [x, product, token, *by_feature]
        return _launch(add_norm_forward, call, inputs, outputs, settings, programs)

    product, bias = (branch.product_RLD, branch.bias_D) if branch else (None, None)
    token, feature = (branch and branch.hashes) or (None, None)
    spread = call.spread(local, ["rows"] * 3 + ["whole"] * 4, "rows")
    return spread(x, product, token, feature, bias, norm.scale_D, norm.bias_D)


def _backward(call: _Call, saved: Any, cotangents: Any) -> tuple[Array, Branch | None, Norm]:
    (sum_RLD, branch, norm), (for_carried, for_normed) = saved, cotangents
    token, feature = (branch and branch.hashes) or (None, None)

    def local(x: Array, *rest: Any) -> Any:
        options = {"carry": call.carry or ""}
        settings, programs = _settings(call, x, branch, norm, PARTIAL_SUMS, **options)
        sums = jax.ShapeDtypeStruct((programs, 3, settings.width), jnp.float32)
        outputs = [x, _unwritten(x) if token is None else x, sums]
        return _launch(add_norm_backward, call, [x, *rest], outputs, settings, programs)

    spread = call.spread(local, ["rows"] * 4 + ["whole"] * 2, "rows")
    for_x, dropped, sums = spread(sum_RLD, for_carried, for_normed, token, feature, norm.scale_D)
    for_scale, for_norm_bias, for_bias = sums.sum(0)
    for_norm = dataclasses.replace(norm, scale_D=for_scale, bias_D=for_norm_bias)
    if branch is None:
        return for_x, None, for_norm
    for_product = (dropped if token is not None else for_x).astype(branch.product_RLD.dtype)
    return for_x, Branch(for_product, for_bias, None, branch.dropout), for_norm


_add_norm.defvjp(_forward, _backward)


def _unwritten(x: Array) -> jax.ShapeDtypeStruct:
    """Stands for an output that these settings leave out."""
    return jax.ShapeDtypeStruct((1,), x.dtype)


def _settings(
    call: _Call, x: Array, branch: Branch | None, norm: Norm, most_programs: float, **options: Any
) -> tuple[Settings, int]:
    """The kernel's settings, and its number of programs."""
    tokens, width = math.prod(x.shape[:-1]), x.shape[-1]
    padded_width = triton.next_power_of_2(width)
    tile = max(1, (TILE if call.capability else INTERPRETED_TILE) // padded_width)
    tiles = max(1, math.ceil(triton.cdiv(tokens, tile) / most_programs))
    rate = branch.dropout if branch and branch.hashes else 0.0
    settings = Settings(
        tokens=tokens,
        width=width,
        padded_width=padded_width,
        tile=tile,
        tiles=tiles,
        stages=3 if padded_width * x.dtype.itemsize <= 8192 else 1,
        epsilon=norm.epsilon,
        centred=norm.kind == "layer",
        branch=branch is not None,
        dropout=bool(branch and branch.hashes),
        threshold=threshold(rate),
        keep_rate=1 - rate,
        **options,
    )
    return settings, triton.cdiv(tokens, tile * tiles)


def _launch(
    kernel: Any, call: _Call, inputs: list[Any], outputs: list[Any], settings: Settings, count: int
) -> list[Array]:
    inputs = [jnp.zeros(1, jnp.uint32) if x is None else x for x in inputs]
    warps = min(16, max(4, settings.padded_width // 256))
    return launch(
        kernel, inputs, outputs, settings, programs=count, capability=call.capability, warps=warps
    )


@triton.jit
def add_norm_forward(
    xs: tl.tensor,
    products: tl.tensor,
    token_hashes: tl.tensor,
    feature_hashes: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    norm_bias: tl.tensor,
    sums: tl.tensor,
    normed: tl.tensor,
    S: tl.constexpr,
) -> None:
    token_T, offsets_TD, inside_TD = _tile(tl.program_id(0), S)
    x_TD = tl.load(xs + offsets_TD, inside_TD, 0.0).to(tl.float32)
    if S.branch:
        branch_TD = tl.load(products + offsets_TD, inside_TD, 0.0).to(tl.float32)
        branch_TD += _by_feature(bias, S)[None, :]
        if S.dropout:
            branch_TD = _dropped(branch_TD, token_hashes, token_T, feature_hashes, S)
        # The norm is of the sum as it is stored, which is what the backward pass will see.
        sum_TD = (x_TD + branch_TD).to(xs.dtype.element_ty)
        if S.write_sum:
            tl.store(sums + offsets_TD, sum_TD, inside_TD)
        x_TD = sum_TD.to(tl.float32)
    unit_TD, _ = _standardized(x_TD, inside_TD, S)
    normed_TD = unit_TD * _by_feature(scale, S)[None, :] + _by_feature(norm_bias, S)[None, :]
    tl.store(normed + offsets_TD, normed_TD.to(normed.dtype.element_ty), inside_TD)


@triton.jit
def add_norm_backward(
    sums: tl.tensor,
    carried_cotangents: tl.tensor,
    normed_cotangents: tl.tensor,
    token_hashes: tl.tensor,
    feature_hashes: tl.tensor,
    scale: tl.tensor,
    for_xs: tl.tensor,
    for_products: tl.tensor,
    partial_sums: tl.tensor,
    S: tl.constexpr,
) -> None:
    scale_D = _by_feature(scale, S)
    for_scale_TD = tl.zeros([S.tile, S.padded_width], tl.float32)
    for_norm_bias_TD = tl.zeros([S.tile, S.padded_width], tl.float32)
    for_bias_TD = tl.zeros([S.tile, S.padded_width], tl.float32)
    # The next tiles are fetched while this one is reduced.
    for number in tl.range(S.tiles, num_stages=S.stages):
        token_T, offsets_TD, inside_TD = _tile(tl.program_id(0) * S.tiles + number, S)
        x_TD = tl.load(sums + offsets_TD, inside_TD, 0.0).to(tl.float32)
        cotangent_TD = tl.load(normed_cotangents + offsets_TD, inside_TD, 0.0).to(tl.float32)
        if S.carry != "":
            carried_TD = tl.load(carried_cotangents + offsets_TD, inside_TD, 0.0).to(tl.float32)
        if S.carry == "normed":
            cotangent_TD += carried_TD
        unit_TD, factor_T = _standardized(x_TD, inside_TD, S)
        for_scale_TD += cotangent_TD * unit_TD
        for_norm_bias_TD += cotangent_TD

        for_unit_TD = cotangent_TD * scale_D[None, :]
        for_x_TD = for_unit_TD - unit_TD * (tl.sum(for_unit_TD * unit_TD, 1) / S.width)[:, None]
        if S.centred:
            for_x_TD -= (tl.sum(for_unit_TD, 1) / S.width)[:, None]
        for_x_TD *= factor_T[:, None]
        if S.carry == "sum":
            for_x_TD += carried_TD
        tl.store(for_xs + offsets_TD, for_x_TD.to(for_xs.dtype.element_ty), inside_TD)
        if S.dropout:
            for_x_TD = _dropped(for_x_TD, token_hashes, token_T, feature_hashes, S)
            tl.store(for_products + offsets_TD, for_x_TD.to(for_xs.dtype.element_ty), inside_TD)
        for_bias_TD += for_x_TD

    feature_D = tl.arange(0, S.padded_width)
    partial_sums += tl.program_id(0) * 3 * S.width + feature_D
    tl.store(partial_sums, tl.sum(for_scale_TD, 0), feature_D < S.width)
    tl.store(partial_sums + S.width, tl.sum(for_norm_bias_TD, 0), feature_D < S.width)
    tl.store(partial_sums + 2 * S.width, tl.sum(for_bias_TD, 0), feature_D < S.width)


@triton.jit
def _tile(number: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns a tile's tokens, its offsets, and the mask of offsets that are in bounds."""
    token_T = number * S.tile + tl.arange(0, S.tile)
    feature_D = tl.arange(0, S.padded_width)
    offsets_TD = token_T[:, None].to(tl.int64) * S.width + feature_D[None, :]
    return token_T, offsets_TD, (token_T[:, None] < S.tokens) & (feature_D[None, :] < S.width)


@triton.jit
def _by_feature(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    feature_D = tl.arange(0, S.padded_width)
    return tl.load(values + feature_D, feature_D < S.width, 0)


@triton.jit
def _dropped(
    x_TD: tl.tensor,
    token_hashes: tl.tensor,
    token_T: tl.tensor,
    feature_hashes: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    hash_T = tl.load(token_hashes + token_T, token_T < S.tokens, 0)
    kept_TD = kept(hash_T, _by_feature(feature_hashes, S), S.threshold)
    return tl.where(kept_TD, x_TD * (1 / S.keep_rate), 0.0)


@triton.jit
def _standardized(x_TD: tl.tensor, inside_TD: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns each token's features at unit variance, and the factor that scaled them."""
    if S.centred:
        x_TD = tl.where(inside_TD, x_TD - (tl.sum(x_TD, 1) / S.width)[:, None], 0.0)
    factor_T = tl.rsqrt(tl.sum(x_TD * x_TD, 1) / S.width + S.epsilon)
    return x_TD * factor_T[:, None], factor_T
