"""The TPU attention kernel, interpreted on the CPU and lowered for a TPU. Nothing compiles it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

from bertjax.kernels import attention, dropout, tpu_attention
from bertjax.kernels.attention import AttentionSpec

pytestmark = pytest.mark.usefixtures("quick_compiles")

STRICT = pltpu.InterpretParams(out_of_bounds_reads="raise", uninitialized_memory="nan")


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 128 columns in spans of two, so that short rows take the paths of long ones."""
    monkeypatch.setattr(tpu_attention, "TILE_BYTES", 1)
    monkeypatch.setattr(tpu_attention, "SPAN_TILES", 2)


def example(rows, length, heads, size):
    """qkv, ids, hashes and the output's gradient, for rows given as their sequences' lengths."""
    random = np.random.default_rng(0)
    ids = np.zeros((len(rows), length), np.int32)
    for row, lengths in zip(ids, rows, strict=True):
        row[: sum(lengths)] = np.repeat(1 + np.arange(len(lengths)), lengths)
    qkv = random.standard_normal((*ids.shape, 3, heads, size), np.float32)
    dout = random.standard_normal((*ids.shape, heads, size), np.float32)
    shapes = (ids.shape, (len(rows), heads, length))
    hashes = dropout.Hashes(*(random.integers(2**32, size=s, dtype=np.uint32) for s in shapes))
    return qkv, ids, hashes, dout


def oracle(qkv, ids, hashes, dout, spec):
    """The output and the gradient in float64, from the definition."""
    query, key, value = np.asarray(qkv, np.float64).transpose(2, 0, 3, 1, 4)
    dout = np.asarray(dout, np.float64).swapaxes(1, 2)
    ahead = np.arange(ids.shape[1]) - np.arange(ids.shape[1])[:, None]
    near = {"both": True, "left": ahead <= 0, "right": ahead >= 0}[spec.direction]
    near &= abs(ahead) <= (np.inf if spec.window is None else spec.window)
    visible = near & (ids[:, None, :, None] == ids[:, None, None, :])
    scale, kept = query.shape[-1] ** -0.5, 1.0
    if hashes is not None:
        halves = hashes.query_RL[:, None, :, None], hashes.key_RHL[:, :, None]
        kept = np.asarray(dropout.kept(*halves, spec.dropout)) / (1 - spec.dropout)
    scores = np.where(visible, query @ key.swapaxes(2, 3) * scale, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    dweights = dout @ value.swapaxes(2, 3) * kept
    dscores = weights * (dweights - (weights * dweights).sum(3, keepdims=True)) * scale
    dqkv = [dscores @ key, dscores.swapaxes(2, 3) @ query, (weights * kept).swapaxes(2, 3) @ dout]
    return (weights * kept @ value).swapaxes(1, 2), np.stack(dqkv).transpose(1, 3, 0, 2, 4)


def both_passes(attend, spec):
    @jax.jit
    def run(qkv, ids, hashes, dout):
        out, pull = jax.vjp(lambda qkv: attend(qkv, ids, hashes, spec), qkv)
        return out, *pull(dout)

    return run


def interpreted(spec, interpret=True):
    return both_passes(functools.partial(tpu_attention.attend, interpret=interpret), spec)


def assert_close(results, expected, where, tolerance=2e-5):
    for got, want in zip(results, expected, strict=True):
        got, want = np.asarray(got, np.float64)[where], np.asarray(want)[where]
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got, want, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("spec", "rows", "length", "heads", "size"),
    [
        (AttentionSpec("both"), [[100, 290, 3], [], [128, 129]], 401, 3, 64),
        (AttentionSpec("right", dropout=0.6), [[300, 20], [5, 260]], 333, 1, 80),
        (AttentionSpec("both", window=129), [[600, 41]], 641, 1, 160),
        (AttentionSpec("left", window=2, dropout=0.1), [[7], [], [2, 4], [1]], 7, 5, 4),
    ],
)
def test_outputs_and_gradients_are_the_definitions(small_tiles, spec, rows, length, heads, size):
    qkv, ids, hashes, dout = example(rows, length, heads, size)
    inputs = qkv, ids, hashes if spec.dropout else None, dout
    results = interpreted(spec)(*inputs)
    assert_close(results, oracle(*inputs, spec), ids > 0)
    assert all(np.isfinite(x).all() for x in results)


def test_bfloat16_is_right_to_its_rounding_and_repeats():
    spec = AttentionSpec("left", dropout=0.1)
    qkv, ids, hashes, dout = example([[700, 324]], 1024, 2, 64)
    inputs = qkv.astype(jnp.bfloat16), ids, hashes, dout.astype(jnp.bfloat16)
    run = interpreted(spec)
    results = run(*inputs)
    assert [x.dtype for x in results] == [jnp.bfloat16] * 2
    assert_close(results, oracle(*inputs, spec), ids > 0, 2e-2)
    assert all(np.array_equal(*pair) for pair in zip(results, run(*inputs), strict=True))


def test_no_read_is_out_of_bounds_or_of_unwritten_memory(small_tiles):
    spec = AttentionSpec("left", dropout=0.1)
    inputs = example([[130, 20]], 151, 1, 32)
    results = interpreted(spec, STRICT)(*inputs)
    assert_close(results, oracle(*inputs, spec), inputs[1] > 0)
    assert all(np.isfinite(x).all() for x in results)


def test_tiles_out_of_reach_are_skipped(small_tiles):
    """A tile that was computed and then masked would spread its NaN, as 0 * NaN."""
    spec = AttentionSpec(window=128)
    qkv, ids, _, dout = example([[512], [256, 256], [256]], 512, 1, 64)
    expected = oracle(qkv, ids, None, dout, spec)
    qkv[0, 384:] = qkv[1:, 256:] = np.nan
    # A gradient is within two windows of all that it depends on.
    clean = np.arange(512) < np.array([[128], [256], [256]])
    assert_close(interpreted(spec)(qkv, ids, None, dout), expected, clean)


def test_idle_steps_fetch_no_other_tile(small_tiles):
    qkv, ids, _, _ = example([[128, 200]], 512, 1, 64)
    plan = tpu_attention._plan(qkv, AttentionSpec("left"), 0.0, True)
    walk = tpu_attention._Walk(plan, plan.tiles)
    tables = jax.jit(lambda: walk.tables(*tpu_attention._ranges(ids, *plan.reach)))()
    fetched = [walk.visited(0, 0, 0, held, np.arange(4), *tables).tolist() for held in range(4)]
    assert fetched == [[0, 0, 0, 0], [1, 1, 1, 1], [1, 1, 1, 2], [3, 3, 3, 3]]


def sharded(qkv, ids, hashes, spec, *, interpret=False):
    rows, heads = P("data"), P("data", "tensor")
    return jax.shard_map(
        functools.partial(tpu_attention.attend, spec=spec, interpret=interpret),
        mesh=jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "tensor")),
        in_specs=(P("data", None, None, "tensor"), rows, dropout.Hashes(rows, heads)),
        out_specs=P("data", None, "tensor"),
        check_vma=False,
    )(qkv, ids, hashes)


def two_layers(attend, saved=attention.KERNEL_RESULTS):
    """Both passes through layers that are scanned under jax.checkpoint."""

    def layers(qkv, *rest):
        policy = jax.checkpoint_policies.save_only_these_names(saved)
        layer = jax.checkpoint(lambda x, _: (x + attend(x, *rest)[:, :, None], None), policy=policy)
        return jax.lax.scan(layer, qkv, length=2)[0][:, :, 0]

    return both_passes(layers, AttentionSpec(dropout=0.2))


def test_scanned_layers_on_a_mesh_match_the_reference():
    inputs = example([[9, 11], [20], [], [3, 5]], 20, 2, 8)
    results = two_layers(functools.partial(sharded, interpret=True))(*inputs)
    assert_close(results, two_layers(attention.reference)(*inputs), inputs[1] > 0)


@pytest.mark.parametrize(("saved", "calls"), [(attention.KERNEL_RESULTS, 2), ("nothing", 3)])
def test_saved_results_spare_a_second_forward_pass(saved, calls):
    traced = two_layers(sharded, saved).trace(*example([[20], [20]], 20, 2, 8))
    module = traced.lower(lowering_platforms=("tpu",)).as_text()
    # JAX leaves a kernel's call in place even if nothing reads its results. XLA removes it.
    read = [
        f"{name}#" in function
        for function in module.split("func.func")
        for name in re.findall(r"(%\d+):\d = stablehlo.custom_call @tpu_custom_call", function)
    ]
    assert sum(read) == calls
    assert "has_side_effect = true" not in module


@pytest.mark.parametrize(
    ("shape", "dtype", "spec"),
    [
        ((256, 128, 3, 12, 64), jnp.bfloat16, AttentionSpec(dropout=0.1)),
        ((64, 512, 3, 12, 64), jnp.bfloat16, AttentionSpec(dropout=0.1)),
        ((32, 1024, 3, 12, 64), jnp.bfloat16, AttentionSpec("left", dropout=0.1)),
        ((1, 8191, 3, 25, 64), jnp.float32, AttentionSpec("left", window=256)),
    ],
)
def test_both_passes_lower_for_a_tpu(shape, dtype, spec):
    rows, length, _, heads, size = shape
    array = jax.ShapeDtypeStruct
    halves = array((rows, length), jnp.uint32), array((rows, heads, length), jnp.uint32)
    exported = jax.export.export(both_passes(tpu_attention.attend, spec), platforms=["tpu"])(
        array(shape, dtype),
        array((rows, length), jnp.int32),
        dropout.Hashes(*halves) if spec.dropout else None,
        array((rows, length, heads, size), dtype),
    )
    module = exported.mlir_module()
    assert module.count("@tpu_custom_call") == 2
    assert "stablehlo.transpose" not in module


def test_only_a_very_wide_head_is_an_obstacle():
    assert tpu_attention.obstacle(100_001, 25, 512) is None
    assert "513" in tpu_attention.obstacle(128, 1, 513)
