import functools
import re
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bertjax import UserError
from bertjax.config import ComputeConfig, ModelConfig
from bertjax.kernels import attention, blocked_attention, fused_attention
from bertjax.kernels.backend import choose_attention, choose_dtype, disagreement
from bertjax.kernels.dropout import Noise, attention_hashes
from bertjax.sharding import rules
from bertjax.sharding.mesh import make_mesh, row_shards

H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0")
T4 = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
V3, V5E = (SimpleNamespace(platform="tpu", device_kind=f"TPU {k}") for k in ("v3", "v5 lite"))
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
CASES = [("both", True), ("left", True), ("left", False), ("right", False)]


def check_against_pytorch(kernel, direction, packed, dtype, tolerance):
    *inputs, weights = np.random.default_rng(0).normal(size=(4, 2, 128, 2, 64)).astype(dtype)
    ids = np.array([[1] * 50 + [2 if packed else 1] * 60 + [0] * 18, [3] * 128], np.int32)
    real = (ids > 0)[..., None, None]
    output, pull = jax.vjp(jax.jit(lambda *qkv: kernel(*qkv, ids)), *inputs)

    tensors = [torch.tensor(x.astype("f4"), requires_grad=True) for x in inputs]
    mask = torch.tensor(ids[:, None, :, None] == ids[:, None, None, :])
    mask = {"both": mask, "left": mask.tril(), "right": mask.triu()}[direction]
    heads_first = [tensor.transpose(1, 2) for tensor in tensors]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)
    expected.backward(torch.tensor(weights.astype("f4") * real))
    wanted = [expected.detach().numpy() * real, *(tensor.grad for tensor in tensors)]
    for ours, theirs in zip([output * real, *pull(weights * real)], wanted, strict=True):
        np.testing.assert_allclose(np.asarray(ours, "f4"), theirs, atol=tolerance)


@pytest.mark.parametrize(("direction", "packed"), CASES)
def test_the_reference_and_the_interpreted_kernels_match_pytorch(direction, packed):
    fused = functools.partial(fused_attention.attend, rate=0.1, interpret=True)
    splash = functools.partial(attention.splash, packed=packed, interpret=True)
    for kernel in (attention.reference, splash, fused):
        with jax.default_matmul_precision("highest"):
            directed = functools.partial(kernel, direction=direction)
            check_against_pytorch(directed, direction, packed, np.float32, 2e-5)


@pytest.mark.parametrize("direction", ["both", "left", "right"])
def test_blocked_attention_matches_pytorch_and_drops_what_the_reference_drops(
    monkeypatch, direction
):
    monkeypatch.setattr(blocked_attention, "LEAST_BLOCK", 48)  # The last block is a short one.
    kernel = functools.partial(blocked_attention.attend, direction=direction, rate=0.3)
    with jax.default_matmul_precision("highest"):
        check_against_pytorch(kernel, direction, True, np.float32, 2e-5)
    model = ModelConfig(hidden=64, heads=2, direction=direction, attention_dropout=0.3)
    assert disagreement(kernel, model, (2, 112), True, jnp.bfloat16) is None


@pytest.fixture
def cudnn_stand_in(monkeypatch):
    """Sends our cuDNN call to JAX's XLA version of the same function."""
    real = jax.nn.dot_product_attention

    def stand_in(*arguments, implementation, **options):
        assert implementation == "cudnn"
        return real(*arguments, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


@pytest.mark.parametrize(("direction", "packed"), CASES)
def test_the_masks_given_to_cudnn_are_right(cudnn_stand_in, direction, packed):
    kernel = functools.partial(attention.cudnn, direction=direction, packed=packed)
    with jax.default_matmul_precision("highest"):
        check_against_pytorch(kernel, direction, packed, np.float32, 2e-5)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU and JAX_PLATFORMS=cuda")
@pytest.mark.parametrize(("direction", "packed"), CASES)
def test_cudnn_matches_pytorch_on_a_gpu(direction, packed):
    kernel = functools.partial(attention.cudnn, direction=direction, packed=packed)
    check_against_pytorch(kernel, direction, packed, jnp.bfloat16, 0.06)


@pytest.mark.parametrize("direction", ["both", "left", "right"])
def test_fused_attention_drops_the_weights_that_the_reference_drops(direction):
    """This is the check at start-up. On a GPU with Triton, it runs the real kernels."""
    compiled = jax.default_backend() == "gpu" and fused_attention.triton()
    model = ModelConfig(hidden=64, heads=2, direction=direction, attention_dropout=0.3)
    options = {"direction": direction, "interpret": not compiled}

    def verdict(rate):
        kernel = functools.partial(fused_attention.attend, rate=rate, **options)
        return disagreement(kernel, model, (2, 96), True, jnp.bfloat16)

    assert verdict(0.3) is None
    assert direction != "both" or "off the reference" in verdict(0.29)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="this JAX has no Triton backend")
@pytest.mark.parametrize("direction", ["both", "left"])
def test_fused_attention_lowers_to_triton_for_a_gpu(direction):
    def gradients(x, ids):
        hashes = attention_hashes(Noise.for_step(0, 0, ids, ids), 12, 0.1)
        attend = functools.partial(fused_attention.attend, direction=direction, rate=0.1)
        return jax.grad(lambda x: attend(*x, ids, hashes).sum())(x)

    x = jax.ShapeDtypeStruct((3, 4, 512, 12, 64), jnp.bfloat16)
    traced = jax.jit(gradients).trace(x, jax.ShapeDtypeStruct((4, 512), jnp.int32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r"custom_call @\S*triton", text)) == 3


def choose(device, dropout=0.0, length=128, **compute):
    model = ModelConfig(hidden=128, heads=2, attention_dropout=dropout)
    return choose_attention(model, ComputeConfig(**compute), device, length=length, packed=True)


@pytest.mark.parametrize(
    ("device", "options", "fused", "said"),
    [
        (CPU, {"dropout": 0.1}, True, "blocked attention with hashed dropout"),
        (CPU, {"dropout": 0.1, "attention": "xla"}, False, "XLA attention with hashed dropout"),
        (V5E, {}, True, "splash attention"),
        (V5E, {"dropout": 0.1}, False, "hashed dropout (not splash: it has no dropout"),
        (V5E, {"length": 100}, False, "multiple of 128"),
        (V3, {}, False, "v4 or later"),
        (H100, {}, True, "cuDNN attention"),
        (H100, {"dropout": 0.1}, False, "hashed dropout (not cudnn: it has no dropout"),
        (H100, {"dtype": "float32"}, False, "needs bfloat16"),
        (T4, {}, False, "needs bfloat16"),
    ],
)
def test_the_kernel_is_chosen_and_named(cudnn_stand_in, device, options, fused, said):
    kernel, description = choose(device, **options)
    assert (kernel is not None) == fused
    assert said in description


def test_cudnn_is_tried_on_each_devices_share_of_a_mesh(cudnn_stand_in):
    mesh = make_mesh("" if jax.device_count() % 2 else "tensor=2")
    model = ModelConfig(hidden=128, heads=2, attention_dropout=0)
    options = {"spread": functools.partial(rules.spread, mesh), "shards": row_shards(mesh)}
    chosen = choose_attention(model, ComputeConfig(), H100, length=64, packed=True, **options)
    assert chosen[1] == "cuDNN attention"


@pytest.mark.parametrize("name", ["cudnn", "splash"])
def test_dropout_is_never_switched_off_for_a_kernel(name):
    with pytest.raises(UserError, match="has no dropout"):
        choose(H100, dropout=0.1, attention=name)


def test_fused_attention_refuses_a_length_that_it_cannot_cut_into_blocks():
    with pytest.raises(UserError, match="multiple of 16"):
        choose(H100, length=100, attention="fused")


def test_without_triton_fused_attention_is_refused_on_a_gpu_and_interpreted_elsewhere(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    with pytest.raises(UserError, match=r"only JAX 0\.11 and earlier"):
        choose(H100, attention="fused")
    kernel, _ = choose(CPU, attention="fused")
    with jax.default_matmul_precision("highest"):
        check_against_pytorch(kernel, "both", True, np.float32, 2e-5)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without cuDNN")
def test_a_cudnn_that_fails_gives_way_to_xla():
    kernel, description = choose(H100)
    assert kernel is None
    assert "it failed on this device" in description


def test_a_kernel_with_right_outputs_and_wrong_gradients_is_caught():
    def kernel(query, key, value, ids):
        return attention.reference(query, jax.lax.stop_gradient(key), value, ids, direction="both")

    model = ModelConfig(hidden=128, heads=2, attention_dropout=0)
    assert "off the reference" in disagreement(kernel, model, (1, 64), True, jnp.bfloat16)


def test_bfloat16_is_chosen_where_the_device_has_it():
    names = [choose_dtype(ComputeConfig(), device).name for device in (H100, V5E, T4, CPU)]
    assert names == ["bfloat16", "bfloat16", "float32", "float32"]
