import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bertjax.kernels.backend import cpu_dot


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("x_shape", "weights_shape", "axes"),
    [
        ((2, 5, 12), (12, 7), ((2,), (0,))),
        ((2, 5, 12), (12, 3, 4), ((2,), (0,))),
        ((2, 5, 3, 4), (3, 4, 12), ((2, 3), (0, 1))),
        ((2, 5, 12), (12, 12), ((2,), (1,))),
    ],
)
def test_results_and_gradients_match_pytorch(x_shape, weights_shape, axes, dtype, tolerance):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape).astype(dtype) for shape in (x_shape, weights_shape)]
    tensors = [torch.tensor(x.astype("f4"), requires_grad=True) for x in inputs]
    expected = torch.tensordot(*tensors, axes)
    cotangent = random.normal(size=expected.shape).astype("f4")
    expected.backward(torch.tensor(cotangent))

    result, pull = jax.vjp(jax.jit(lambda *x: cpu_dot(*x, (axes, ((), ())))), *inputs)
    wanted = [expected.detach(), *(tensor.grad for tensor in tensors)]
    for ours, theirs in zip([result, *pull(cotangent)], wanted, strict=True):
        limit = tolerance * float(theirs.abs().max())
        np.testing.assert_allclose(np.asarray(ours, "f4"), theirs, rtol=0, atol=limit)


def test_the_backward_products_are_as_the_bfloat16_kernel_needs_them():
    def gradients(x, weights):
        return jax.grad(lambda *x: cpu_dot(*x, (((1,), (0,)), ((), ()))).sum(), (0, 1))(x, weights)

    text = jax.jit(gradients).lower(*np.ones((2, 8, 8), jnp.bfloat16)).as_text()
    products = re.findall(r"contracting_dims = \[(\d)\].*x(\w+)>\) -> tensor<8x8x(\w+)>", text)
    assert products == [("1", "bf16", "f32")] * 2
