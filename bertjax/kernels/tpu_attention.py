"""Flash attention for TPUs in Pallas, with sequence ids, direction, window and hashed dropout.

R rows, L columns, H heads, K features of a head. The kernels read the queries, keys and values
from the fused QKV array, one group of heads at a time: G groups, each W lanes wide, which is
128 unless a head is wider. Q and M are the queries and keys of a tile.

Scores are held as [M, Q], with the queries along the lanes. Each per-query statistic is then
one dense row, the softmax reduces over sublanes, and no matmul needs its scores transposed.

No test compiles this with Mosaic, so it keeps to the plainest constructs: 32-bit elementwise
arithmetic and transposes, signed integers, and slices that never split the 128 lanes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bertjax.kernels import dropout
from bertjax.kernels.attention import KERNEL_RESULTS, AttentionSpec, ranges

LANES, SUBLANES = 128, 8
# These three are sized for the backward pass in 16 MiB of VMEM, the smallest default limit.
TILE_BYTES = 128 * 1024
"""The size of a tile of one group's queries: 512 of them in bfloat16."""
SPAN_TILES = 8
"""The most tiles of queries whose gradient is summed in VMEM at once."""
WIDEST_HEAD = 512
_HIDDEN = -1e30


def obstacle(length: int, heads: int, head_size: int) -> str | None:
    """Why the kernel cannot take this shape, or None if it can."""
    if head_size > WIDEST_HEAD:
        return f"its heads have at most {WIDEST_HEAD} features, and these have {head_size}"
    return None


def attend(
    qkv_RL3HK: Array,
    ids_RL: Array,
    hashes: dropout.Hashes | None,
    spec: AttentionSpec,
    *,
    interpret: bool | pltpu.InterpretParams = False,
) -> Array:
    """Attention [R, L, H, K] on one device. A column of padding attends to itself alone."""
    rows, length, _, heads, head_size = qkv_RL3HK.shape
    plan = _plan(qkv_RL3HK, spec, 0.0 if hashes is None else spec.dropout, interpret)
    shape = (rows, plan.tiles * plan.tile, plan.groups * plan.heads, plan.head_size)
    qkv = _padded(qkv_RL3HK, *shape[:2], 3, *shape[2:]).reshape(*shape[:2], -1)
    out = _attend(plan, qkv, _padded(ids_RL, *shape[:2]), hashes if plan.rate else None)
    return out.reshape(shape)[:, :length, :heads, :head_size]


@dataclass(frozen=True)
class _Plan:
    """How the padded arrays are cut into grid steps, and the kernels' constants."""

    rows: int
    """Rows in a grid step."""
    groups: int
    heads: int
    """Heads in a group."""
    head_size: int
    tile: int
    tiles: int
    span: int
    """Tiles in a span."""
    reach: tuple[int, int]
    scale: float
    rate: float
    interpret: Any

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def features(self, head: int) -> slice:
        return slice(head * self.head_size, (head + 1) * self.head_size)


def _plan(qkv_RL3HK: Array, spec: AttentionSpec, rate: float, interpret: Any) -> _Plan:
    rows, length, _, heads, head_size = qkv_RL3HK.shape
    # Heads are padded until one, two or four of them fill a group.
    size = max(pl.next_power_of_2(head_size), LANES // min(pl.next_power_of_2(heads), 4))
    width = max(size, LANES)
    longest = max(TILE_BYTES // (width * qkv_RL3HK.dtype.itemsize), LANES)
    spans = pl.cdiv(length, SPAN_TILES * longest)
    span = pl.cdiv(length, spans * longest)
    tile = pl.cdiv(length, spans * span * LANES) * LANES
    # One short row is too little work to hide the fixed cost of a grid step.
    most_rows = 2 * longest // tile if length <= longest else 1
    return _Plan(
        rows=max(count for count in range(1, most_rows + 1) if rows % count == 0),
        groups=pl.cdiv(heads * size, width),
        heads=width // size,
        head_size=size,
        tile=tile,
        tiles=spans * span,
        span=span,
        reach=spec.reach(length),
        scale=head_size**-0.5,
        rate=rate,
        interpret=interpret,
    )


def _padded(x: Array, *shape: int) -> Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _ranges(ids_RL: Array, before: int, after: int) -> tuple[Array, Array]:
    """`ranges` with each column of padding as a sequence, so that its tiles are skipped too."""
    ids_RL = jnp.where(ids_RL > 0, ids_RL.astype(jnp.int32), -jnp.arange(ids_RL.shape[1]))
    return ranges(ids_RL, before, after)


@dataclass(frozen=True)
class _Walk:
    """A grid of (rows, group, span, held tile, step). The steps visit the span's tiles that the
    held tile can reach. Two tables in SMEM give the first such tile and the count."""

    plan: _Plan
    span: int

    @property
    def spans(self) -> int:
        return self.plan.tiles // self.span

    @property
    def steps(self) -> int:
        return min(self.span, 1 + sum(pl.cdiv(side, self.plan.tile) for side in self.plan.reach))

    def tables(self, start_RL: Array, stop_RL: Array) -> tuple[Array, Array]:
        plan = self.plan
        shape = (-1, plan.rows, 1, plan.tiles, plan.tile)
        low = jnp.arange(self.spans)[:, None] * self.span
        high = low + self.span - 1
        first = jnp.maximum(start_RL.reshape(shape)[..., 0].min(1) // plan.tile, low)
        last = jnp.minimum((stop_RL.reshape(shape)[..., -1].max(1) - 1) // plan.tile, high)
        return jnp.minimum(first, high).ravel(), jnp.maximum(last + 1 - first, 0).ravel()

    def visit(self, *place: Any) -> tuple[Array, Array]:
        """The tile that a step visits, and whether the step has work.

        Idle steps index the first tile, so they fetch nothing more. They come first, so that the
        last step's arithmetic hides the fetch for the next held tile.
        """
        rows, _, span, held, step, first_ref, count_ref = place
        entry = (rows * self.spans + span) * self.plan.tiles + held
        done = step - (self.steps - count_ref[entry])
        return first_ref[entry] + jnp.maximum(done, 0), done >= 0

    def visited(self, *place: Any) -> Array:
        return self.visit(*place)[0]

    def held(self, *place: Any) -> Array:
        return place[3]

    def call(self, kernel: Any, rows: int, out_shape: Any, **specs: Any) -> Callable[..., Any]:
        plan = self.plan
        grid = (rows // plan.rows, plan.groups, self.spans, plan.tiles, self.steps)
        # The backward pass sums over held tiles, so two cores must not split that axis.
        semantics: Any = ("parallel",) * 3 + ("arbitrary",) * 2
        return pl.pallas_call(
            functools.partial(kernel, self),
            out_shape,
            grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=2, grid=grid, **specs),
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            interpret=plan.interpret,
            name=f"attention{kernel.__name__}",
        )


class _Inputs(NamedTuple):
    """The inputs of both passes, as arrays, as their block specs, or as refs."""

    query: Any
    key: Any
    value: Any
    per_query: Any
    """[R, 8, L], whose sublanes are each query's start, stop and hash."""
    key_hashes: Any
    """[R, G, 8, L] with a sublane for each head, or None."""


def _inputs(plan: _Plan, qkv: Array, ids_RL: Array, hashes: dropout.Hashes | None) -> _Inputs:
    rows, length = ids_RL.shape
    per_query, key_hashes = list(_ranges(ids_RL, *plan.reach)), None
    if hashes is not None:
        query_RL, key_RHL = (lax.bitcast_convert_type(half, jnp.int32) for half in hashes)
        per_query.append(_padded(query_RL, rows, length))
        key_RHL = _padded(key_RHL, rows, plan.groups * plan.heads, length)
        key_hashes = key_RHL.reshape(rows, plan.groups, plan.heads, length)
        key_hashes = _padded(key_hashes, rows, plan.groups, SUBLANES, length)
    stacked = _padded(jnp.stack(per_query, 1), rows, SUBLANES, length)
    return _Inputs(qkv, qkv, qkv, stacked, key_hashes)


def _input_specs(plan: _Plan, queries: Callable[..., Any], keys: Callable[..., Any]) -> _Inputs:
    return _Inputs(
        _features_spec(plan, queries),
        _features_spec(plan, keys, part=1),
        _features_spec(plan, keys, part=2),
        pl.BlockSpec((plan.rows, SUBLANES, plan.tile), lambda *at: (at[0], 0, queries(*at))),
        _per_head_spec(plan, keys) if plan.rate else None,
    )


def _features_spec(plan: _Plan, tile: Callable[..., Any], part: int = 0) -> pl.BlockSpec:
    shape = (plan.rows, plan.tile, plan.width)
    return pl.BlockSpec(shape, lambda *at: (at[0], tile(*at), part * plan.groups + at[1]))


def _per_head_spec(plan: _Plan, tile: Callable[..., Any]) -> pl.BlockSpec:
    shape = (plan.rows, None, SUBLANES, plan.tile)
    return pl.BlockSpec(shape, lambda *at: (at[0], at[1], 0, tile(*at)))


def _for_rows(plan: _Plan, condition: Array) -> Callable[[Callable[[Array], None]], None]:
    """A decorator that runs a function on each of the step's rows, if the condition holds."""

    def run(body: Callable[[Array], None]) -> None:
        # Unrolled, one row's matmuls overlap another's softmax. A CPU would only compile longer.
        @pl.when(condition)
        def _() -> None:
            lax.fori_loop(0, plan.rows, lambda row, _: body(row), None, unroll=not plan.interpret)

    return run


def _dot(left: Array, right: Array, *, transposed: bool = False) -> Array:
    """left @ right, or left @ right.T, in float32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (int(transposed),)), ((), ()))
    return lax.dot_general(left, right, dimensions, precision, preferred_element_type=jnp.float32)


def _one_head(plan: _Plan, x_QW: Array, head: int) -> Array:
    """Zeroes the other heads' lanes. The MXU takes as long over 64 lanes as over all 128."""
    if plan.heads == 1:
        return x_QW
    lane_QW, own = lax.broadcasted_iota(jnp.int32, x_QW.shape, 1), plan.features(head)
    return jnp.where((lane_QW >= own.start) & (lane_QW < own.stop), x_QW, 0.0)


def _visible(plan: _Plan, refs: _Inputs, row: Array, key_tile: Array) -> Array:
    key_MQ = lax.broadcasted_iota(jnp.int32, (plan.tile, plan.tile), 0)
    start_1Q, stop_1Q = (refs.per_query[row, i : i + 1] - key_tile * plan.tile for i in (0, 1))
    return (key_MQ >= start_1Q) & (key_MQ < stop_1Q)


def _dropper(plan: _Plan, refs: _Inputs, row: Array, head: int) -> Callable[[Array], Array]:
    """A function that zeroes what dropout drops from [M, Q]: `dropout.kept` in signed integers."""
    if not plan.rate:
        return lambda x_MQ: x_MQ
    keys = jnp.broadcast_to(refs.key_hashes[row, head : head + 1], (LANES, plan.tile)).T
    bits = jnp.tile(keys, (1, plan.tile // LANES)) ^ refs.per_query[row, 2:3]
    bits *= dropout.FIRST.view(np.int32)
    bits = (bits ^ lax.shift_right_logical(bits, np.int32(15))) * dropout.SECOND.view(np.int32)
    # With their top bits flipped, signed integers are in the order of the unsigned ones.
    kept_MQ = bits ^ np.int32(-(2**31)) >= np.int32(dropout.threshold(plan.rate) - 2**31)
    return lambda x_MQ: jnp.where(kept_MQ, x_MQ, 0.0)


def _forward_kernel(walk: _Walk, first_ref: Any, count_ref: Any, refs: _Inputs, *rest: Any) -> None:
    """Holds a tile of queries, and runs an online softmax over the tiles of keys."""
    out_ref, lse_ref, max_ref, total_ref, sum_ref = rest
    plan, dtype = walk.plan, out_ref.dtype
    place = [pl.program_id(axis) for axis in range(5)]
    step, (key_tile, busy) = place[4], walk.visit(*place, first_ref, count_ref)

    @pl.when(step == 0)
    def _() -> None:
        max_ref[...] = jnp.full_like(max_ref, _HIDDEN)
        total_ref[...] = jnp.zeros_like(total_ref)
        sum_ref[...] = jnp.zeros_like(sum_ref)

    @_for_rows(plan, busy)
    def _(row: Array) -> None:
        visible_MQ = _visible(plan, refs, row, key_tile)
        queries_QW = refs.query[row].astype(jnp.float32) * plan.scale
        values_WM = refs.value[row].astype(jnp.float32).T
        for head in range(plan.heads):
            line, own = slice(head, head + 1), plan.features(head)
            query_QW = _one_head(plan, queries_QW, head).astype(dtype)
            scores_MQ = _dot(refs.key[row], query_QW, transposed=True)
            scores_MQ = jnp.where(visible_MQ, scores_MQ, _HIDDEN)
            # What a query sums before its first visible key decays to exactly 0 at that key.
            max_1Q = jnp.maximum(max_ref[row, line], scores_MQ.max(0, keepdims=True))
            decay_1Q = jnp.exp(max_ref[row, line] - max_1Q)
            weights_MQ = jnp.exp(scores_MQ - max_1Q)
            max_ref[row, line] = max_1Q
            total_1Q = weights_MQ.sum(0, keepdims=True)
            total_ref[row, line] = decay_1Q * total_ref[row, line] + total_1Q
            weights_MQ = _dropper(plan, refs, row, head)(weights_MQ).astype(dtype)
            sum_KQ = _dot(values_WM[own].astype(dtype), weights_MQ)
            sum_ref[row, own] = decay_1Q * sum_ref[row, own] + sum_KQ

    @_for_rows(plan, step == walk.steps - 1)
    def _(row: Array) -> None:
        # Dropout's scale goes into the divisor and the log-sum-exp, once for each query.
        total_ref[row] *= 1 - plan.rate
        lse_ref[row] = max_ref[row] + jnp.log(total_ref[row])
        for head in range(plan.heads):
            sum_ref[row, plan.features(head)] *= 1 / total_ref[row, head : head + 1]
        out_ref[row] = sum_ref[row].T.astype(dtype)


def _backward_kernel(
    walk: _Walk, first_ref: Any, count_ref: Any, refs: _Inputs, *rest: Any
) -> None:
    """Holds a tile of keys, and computes each tile of weights once for all three gradients."""
    out_ref, lse_ref, dout_ref, dquery_ref, dkey_ref, dvalue_ref, *sums = rest
    dquery_sum, dkey_sum, dvalue_sum = sums
    plan, dtype = walk.plan, out_ref.dtype
    place = [pl.program_id(axis) for axis in range(5)]
    (span, key_tile, step), (query_tile, busy) = place[2:], walk.visit(*place, first_ref, count_ref)

    @pl.when((key_tile == 0) & (step == 0))
    def _() -> None:
        dquery_sum[...] = jnp.zeros_like(dquery_sum)

    @pl.when(step == 0)
    def _() -> None:
        dkey_sum[...] = jnp.zeros_like(dkey_sum)
        dvalue_sum[...] = jnp.zeros_like(dvalue_sum)

    @_for_rows(plan, busy)
    def _(row: Array) -> None:
        visible_MQ = _visible(plan, refs, row, key_tile)
        queries_QW = refs.query[row].astype(jnp.float32) * plan.scale
        keys_WM = refs.key[row].astype(jnp.float32).T
        douts_QW = dout_ref[row].astype(jnp.float32)
        products_WQ = (douts_QW * out_ref[row].astype(jnp.float32)).T
        for head in range(plan.heads):
            own, drop = plan.features(head), _dropper(plan, refs, row, head)
            query_QW = _one_head(plan, queries_QW, head).astype(dtype)
            dout_QW = _one_head(plan, douts_QW, head).astype(dtype)
            scores_MQ = _dot(refs.key[row], query_QW, transposed=True)
            scores_MQ = jnp.where(visible_MQ, scores_MQ, _HIDDEN)
            weights_MQ = jnp.exp(scores_MQ - lse_ref[row, head : head + 1])
            dvalue_sum[row] += _dot(drop(weights_MQ).astype(dtype), dout_QW)
            dweights_MQ = drop(_dot(refs.value[row], dout_QW, transposed=True))
            # These weights carry dropout's scale, which the softmax's own term must not have.
            mean_1Q = products_WQ[own].sum(0, keepdims=True) * (1 - plan.rate)
            dscores_MQ = (weights_MQ * (dweights_MQ - mean_1Q)).astype(dtype)
            dkey_sum[row] += _dot(dscores_MQ, query_QW)
            dquery_KQ = _dot(keys_WM[own].astype(dtype), dscores_MQ)
            dquery_sum[row, query_tile - span * walk.span, own] += dquery_KQ

    @pl.when(step == walk.steps - 1)
    def _() -> None:
        dkey_ref[...] = dkey_sum[...].astype(dkey_ref.dtype)
        dvalue_ref[...] = dvalue_sum[...].astype(dvalue_ref.dtype)

    @_for_rows(plan, (key_tile == plan.tiles - 1) & (step == walk.steps - 1))
    def _(row: Array) -> None:
        for tile in range(walk.span):
            dquery_QW = dquery_sum[row, tile].T * plan.scale
            dquery_ref[row, pl.ds(tile * plan.tile, plan.tile)] = dquery_QW.astype(dtype)


def _forward(
    plan: _Plan, qkv: Array, ids_RL: Array, hashes: dropout.Hashes | None
) -> tuple[Array, Any]:
    rows, length = ids_RL.shape
    walk = _Walk(plan, plan.tiles)
    out, lse = walk.call(
        _forward_kernel,
        rows,
        [
            jax.ShapeDtypeStruct((rows, length, plan.groups * plan.width), qkv.dtype),
            jax.ShapeDtypeStruct((rows, plan.groups, SUBLANES, length), jnp.float32),
        ],
        in_specs=[_input_specs(plan, walk.held, walk.visited)],
        out_specs=[_features_spec(plan, walk.held), _per_head_spec(plan, walk.held)],
        scratch_shapes=[
            pltpu.VMEM((plan.rows, size, plan.tile), jnp.float32)
            for size in (SUBLANES, SUBLANES, plan.width)
        ],
    )(*walk.tables(*_ranges(ids_RL, *plan.reach)), _inputs(plan, qkv, ids_RL, hashes))
    out, lse = checkpoint_name(out, KERNEL_RESULTS), checkpoint_name(lse, KERNEL_RESULTS)
    return out, (qkv, ids_RL, hashes, out, lse)


def _backward(plan: _Plan, saved: Any, dout: Array) -> tuple[Array, None, None]:
    qkv, ids_RL, hashes, out, lse = saved
    walk, block = _Walk(plan, plan.span), (plan.rows, plan.tile, plan.width)
    # Each span of queries writes its own share of the gradients of the keys and values.
    share_dtype = out.dtype if walk.spans == 1 else jnp.float32
    shares = jax.ShapeDtypeStruct((walk.spans, *out.shape), share_dtype)
    share_spec = pl.BlockSpec((None, *block), lambda *at: (at[2], at[0], at[3], at[1]))
    span_block = (plan.rows, plan.span * plan.tile, plan.width)
    out_spec, lse_spec = _features_spec(plan, walk.visited), _per_head_spec(plan, walk.visited)
    tables = walk.tables(*_ranges(ids_RL, *plan.reach[::-1]))
    dquery, *dothers = walk.call(
        _backward_kernel,
        len(out),
        [jax.ShapeDtypeStruct(out.shape, out.dtype), shares, shares],
        in_specs=[_input_specs(plan, walk.visited, walk.held), out_spec, lse_spec, out_spec],
        out_specs=[pl.BlockSpec(span_block, lambda *at: (at[0], at[2], at[1])), *[share_spec] * 2],
        scratch_shapes=[
            pltpu.VMEM(shape, jnp.float32)
            for shape in ((plan.rows, plan.span, plan.width, plan.tile), block, block)
        ],
    )(*tables, _inputs(plan, qkv, ids_RL, hashes), out, lse, dout)
    return jnp.concat([dquery, *(d.sum(0).astype(out.dtype) for d in dothers)], axis=2), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, qkv: Array, ids_RL: Array, hashes: dropout.Hashes | None) -> Array:
    """Attention from padded [R, L, 3 * G * W] to [R, L, G * W]."""
    return _forward(plan, qkv, ids_RL, hashes)[0]


_attend.defvjp(_forward, _backward)
