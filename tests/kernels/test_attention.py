"""The reference, the CPU's kernel and the vendors' kernels, against PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.kernels import attention
from bertjax.kernels.attention import AttentionSpec
from bertjax.kernels.dropout import Noise, attention_hashes

CASES = [
    (AttentionSpec("both"), True),
    (AttentionSpec("left"), True),
    (AttentionSpec("left"), False),
    (AttentionSpec("right"), False),
    (AttentionSpec("both", window=20), True),
    (AttentionSpec("left", window=7), False),
]
IDS = np.array([[1] * 50 + [2] * 60 + [0] * 18, [3] * 128], np.int32)


def check_against_pytorch(kernel, spec, packed, dtype=np.float32, tolerance=2e-5):
    torch = pytest.importorskip("torch")
    *inputs, weights = np.random.default_rng(0).normal(size=(4, 2, 128, 2, 64)).astype(dtype)
    ids = IDS if packed else np.minimum(IDS, 1)
    real = (ids > 0)[..., None, None]
    with jax.default_matmul_precision("highest"):
        attend = jax.jit(lambda *qkv: kernel(jnp.stack(qkv, 2), ids, None, spec))
        output, pull = jax.vjp(attend, *inputs)
        gradients = pull(weights * real)

    tensors = [torch.tensor(x.astype("f4"), requires_grad=True) for x in inputs]
    mask = torch.tensor(ids[:, None, :, None] == ids[:, None, None, :])
    mask = {"both": mask, "left": mask.tril(), "right": mask.triu()}[spec.direction]
    mask = mask.tril(spec.window).triu(-spec.window) if spec.window else mask
    heads_first = [tensor.transpose(1, 2) for tensor in tensors]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)
    expected.backward(torch.tensor(weights.astype("f4") * real))
    wanted = [expected.detach().numpy() * real, *(tensor.grad for tensor in tensors)]
    for ours, theirs in zip([output * real, *gradients], wanted, strict=True):
        np.testing.assert_allclose(np.asarray(ours, "f4"), theirs, atol=tolerance)


@pytest.mark.parametrize(("spec", "packed"), CASES, ids=str)
def test_the_reference_and_interpreted_splash_match_pytorch(spec, packed):
    check_against_pytorch(attention.reference, spec, packed)
    splash = functools.partial(attention.splash, packed=packed, interpret=True)
    check_against_pytorch(splash, spec, packed)


@pytest.mark.parametrize("spec", [spec for spec, _ in CASES[:2] + CASES[3:5]], ids=str)
def test_blocked_attention_matches_pytorch_and_drops_what_the_reference_drops(monkeypatch, spec):
    monkeypatch.setattr(attention, "LEAST_BLOCK", 48)  # The last block is a short one.
    check_against_pytorch(attention.blocked, spec, True)

    spec = AttentionSpec(spec.direction, spec.window, 0.3)
    hashes = attention_hashes(Noise.for_step(0, 0, IDS, np.indices(IDS.shape)[1]), 2, 0.3)
    qkv = np.random.default_rng(0).normal(size=(2, 128, 3, 2, 8)).astype("f4")

    def gradient(kernel):
        def total(qkv):
            return (kernel(qkv, IDS, hashes, spec)[IDS > 0] ** 2).sum()

        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.grad(total))(qkv)

    expected = gradient(attention.reference)
    np.testing.assert_allclose(gradient(attention.blocked), expected, atol=1e-4)


@pytest.mark.parametrize(("spec", "packed"), CASES, ids=str)
def test_the_masks_given_to_cudnn_are_right(monkeypatch, spec, packed):
    """Sends our cuDNN call to JAX's XLA version of the same function."""
    real = jax.nn.dot_product_attention

    def stand_in(*arguments, implementation, **options):
        assert implementation == "cudnn"
        return real(*arguments, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    check_against_pytorch(functools.partial(attention.cudnn, packed=packed), spec, packed)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU and JAX_PLATFORMS=cuda")
@pytest.mark.parametrize(("spec", "packed"), CASES, ids=str)
def test_cudnn_matches_pytorch_on_a_gpu(spec, packed):
    kernel = functools.partial(attention.cudnn, packed=packed)
    check_against_pytorch(kernel, spec, packed, jnp.bfloat16, 0.06)


RANGES = jax.jit(attention.ranges)


@given(st.sets(st.integers(1, 11)), st.sampled_from(["both", "left", "right"]), st.integers(0, 13))
def test_the_ranges_hold_just_what_a_column_can_meet(starts, direction, window):
    ids = np.cumsum([column in starts for column in range(12)])[None] * 5 % 13
    spec = AttentionSpec(direction, None if window == 13 else window)
    signs = {"both": (-1, 0, 1), "left": (-1, 0), "right": (0, 1)}[direction]
    sees = np.array(
        [
            [
                ids[0, q] == ids[0, k] and np.sign(k - q) in signs and abs(k - q) <= window
                for k in range(12)
            ]
            for q in range(12)
        ]
    )
    for reach, expected in ((spec.reach(12), sees), (spec.reach(12)[::-1], sees.T)):
        start, stop = (np.asarray(each)[0, :, None] for each in RANGES(ids, *reach))
        np.testing.assert_array_equal((start <= np.arange(12)) & (np.arange(12) < stop), expected)


@pytest.mark.parametrize(("capacity", "filled"), [(16, 9), (64, 32), (75, 63), (75, 74)])
def test_one_querys_attention_over_a_cache_matches_pytorch(capacity, filled):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(filled)
    query, key, value = (
        random.normal(size=(2, size, 3, 8)).astype("f4") for size in (1, capacity, capacity)
    )
    ids = np.ones((2, capacity), np.int32)
    ids[1, : filled - 2] = 0
    found = attention.cached(
        query, key, value, ids[:, -1:], ids, AttentionSpec("left"), filled, one_cpu=True
    )
    mask = torch.tensor((ids > 0) & (np.arange(capacity) <= filled))[:, None, None]
    inputs = (torch.tensor(x).transpose(1, 2) for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask).transpose(1, 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)
