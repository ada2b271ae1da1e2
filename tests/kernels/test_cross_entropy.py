import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.kernels.backend import Backend
from bertjax.kernels.cross_entropy import Vocabulary, vocabulary_logits, vocabulary_loss

torch = pytest.importorskip("torch")

RANDOM = np.random.default_rng(0)
FEATURES, TABLE, BIAS = (RANDOM.normal(size=s).astype("f4") for s in ((2, 9, 8), (150, 8), 150))
LABELS = RANDOM.integers(150, size=(2, 9))


def nats(features, table, bias, dtype=jnp.float32, cap=None):
    return vocabulary_loss(features, Vocabulary(table, bias, cap), LABELS, Backend(dtype))


@pytest.mark.parametrize("cap", [None, 3.0])
def test_loss_and_gradients_match_pytorch_despite_the_padding(cap):
    tensors = [torch.tensor(x, requires_grad=True) for x in (FEATURES, TABLE, BIAS)]
    logits = (tensors[0] @ tensors[1].T + tensors[2]).transpose(1, 2)
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS), reduction="none")
    weights = np.arange(18, dtype="f4").reshape(2, 9) / 9
    expected.backward(torch.tensor(weights))
    ours, pull = jax.vjp(lambda *x: nats(*x, cap=cap), FEATURES, TABLE, BIAS)
    np.testing.assert_allclose(ours, expected.detach(), atol=1e-5)
    for gradient, tensor in zip(pull(weights), tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_padding_has_no_probability(dtype):
    logits = vocabulary_logits(FEATURES, Vocabulary(TABLE), Backend(dtype))
    assert logits.shape[-1] == 256
    assert not jax.nn.softmax(logits)[..., 150:].any()


def test_a_large_common_offset_costs_bfloat16_no_precision():
    rounded = nats(FEATURES, TABLE + 100, None, jnp.bfloat16)
    assert rounded.dtype == jnp.float32
    np.testing.assert_allclose(rounded, nats(FEATURES, TABLE, None), atol=0.1)


def test_capped_logits_are_not_shifted_in_bfloat16():
    rounded, exact = (nats(FEATURES, TABLE + 1, None, t, 3.0) for t in (jnp.bfloat16, jnp.float32))
    np.testing.assert_allclose(rounded, exact, atol=0.1)
