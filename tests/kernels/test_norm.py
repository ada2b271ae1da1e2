import numpy as np
import pytest

from bertjax.kernels import norm

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_the_sum_and_its_norm_match_pytorch(kind):
    random = np.random.default_rng(0)
    x, product = random.normal(1, 2, size=(2, 2, 5, 24)).astype("f4")
    bias, scale, norm_bias = random.normal(size=(3, 24)).astype("f4")
    branch, weights = norm.Branch(product, bias, None, 0.1), norm.Norm(scale, norm_bias, 0.5, kind)
    total = torch.tensor(x + product + bias)
    functional = torch.nn.functional
    expected = (functional.layer_norm if kind == "layer" else functional.rms_norm)(
        total, (24,), weight=torch.tensor(scale), eps=0.5
    ) + torch.tensor(norm_bias)
    for carry, wanted in (("sum", total), ("normed", expected)):
        carried, normed = norm.reference(x, branch, weights, np.float32, carry)
        np.testing.assert_allclose(normed, expected, atol=1e-5)
        np.testing.assert_allclose(carried, wanted, atol=1e-5)
