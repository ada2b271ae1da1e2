"""Weights that are laid out for inference, and int8."""

import jax
import numpy as np
import pytest
import torch
import transformers

import bertjax
from bertjax import UserError
from bertjax.config import ComputeConfig
from bertjax.config.fields import from_dict
from bertjax.kernels.matrices import as_kernel, as_unsigned, laid_out, multiply, quantized_table
from tests import oracle
from tests.support import exhaustive

pytestmark = pytest.mark.usefixtures("quick_compiles")

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.normal(size=(3, 16, 40)).astype("f4")


def rounded(x):
    scales = x.abs().amax(1) / 127
    zeros = torch.zeros(len(x), dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -127, 127)


@pytest.mark.parametrize("one_cpu", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 16, 200])
@pytest.mark.parametrize("int8", [False, True])
def test_every_form_of_the_product_equals_pytorchs(int8, rows, one_cpu):
    x = np.random.default_rng(rows).normal(size=(rows, 3, 16)).astype("f4")
    left, right = torch.tensor(x).flatten(1), torch.tensor(KERNEL).flatten(0, 1).T
    expected = rounded(left) @ rounded(right).T if int8 else left @ right.T
    found = jax.jit(multiply, static_argnums=2)(x, laid_out(KERNEL, 2, int8), one_cpu)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 16, 200])
def test_the_unsigned_product_gives_the_very_same_numbers(rows):
    x = np.random.default_rng(rows).normal(size=(rows, 3, 16)).astype("f4")
    x[0], product = 1, jax.jit(multiply, static_argnums=2)
    matrix = laid_out(np.where(np.arange(40) < 2, np.sign(KERNEL[0, 0]), KERNEL), 2, True)
    np.testing.assert_array_equal(product(x, as_unsigned(matrix), True), product(x, matrix, True))
    np.testing.assert_array_equal(as_kernel(as_unsigned(matrix)), as_kernel(matrix))


def test_a_kernel_comes_back_from_its_layout():
    np.testing.assert_array_equal(as_kernel(laid_out(KERNEL, 2, False)), KERNEL)
    np.testing.assert_allclose(as_kernel(laid_out(KERNEL, 1, True)), KERNEL, atol=0.02)


def test_zeros_stay_zero_and_what_is_not_finite_stays_so():
    x = np.zeros((3, 3, 16), "f4")
    x[1, 0, 0], x[2, 0, 0] = np.nan, np.inf
    found = multiply(x, laid_out(KERNEL, 2, True), True)
    assert not found[0].any() and not np.isfinite(found[1:]).any()
    assert not multiply(KERNEL.T.swapaxes(1, 2), laid_out(0 * KERNEL, 2, True), True).any()


def test_a_huge_feature_costs_the_output_table_no_precision():
    table, x = RANDOM.normal(size=(300, 64)), RANDOM.normal(size=(8, 64))
    table[:, 0], x[:, 0] = 0.01 * table[:, 0] - 0.5, 200
    found = multiply(x.astype("f4"), quantized_table(table.astype("f4")), True)
    assert np.abs(found - x @ table.T).max() < 0.05 * (x @ table.T).std()


def test_params_are_the_stored_tree_and_can_be_replaced(byte_gpt2):
    folder, reference, _ = byte_gpt2
    expected = reference.transformer.h[1].mlp.c_fc.weight
    for dtype, kernel in ("float32", expected), ("int8", rounded(expected.T).T):
        model = bertjax.load(folder, mesh="data=1", dtype=dtype)
        found = model.params["encoder"]["layer_1"]["feed_forward"]["up"]["kernel"]
        np.testing.assert_allclose(found, kernel, atol=1e-6)
    before, held = model.score([5, 6, 7]).logprob, model.params
    model.params = held
    assert model.score([5, 6, 7]).logprob == pytest.approx(before, abs=1e-5)
    assert held["encoder"]["layer_1"]["feed_forward"]["up"]["kernel"] is found
    model.params = jax.tree.map(lambda x: 0 * x, held)
    assert model.score([5, 6, 7]).logprob == pytest.approx(-3 * np.log(257))


@pytest.mark.parametrize("mesh", ["data=1", exhaustive("data=2,fsdp=2,tensor=2")])
def test_distilgpt2_in_int8_stays_near_transformers(released, mesh):
    folder = released("distilbert/distilgpt2")
    model = bertjax.load(folder, mesh=mesh, dtype="int8")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    prompt = model.tokenizer.encode("The ferries stopped when the harbour froze, and").ids
    ids = [50256, *prompt, *model.generate([50256, *prompt], temperature=0, max_new_tokens=5).ids]
    logprobs = reference(oracle.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    expected = logprobs[range(len(ids) - 1), ids[1:]]
    assert 1e-3 < np.abs(model.score(ids[1:]).logprobs - expected.numpy()).mean() < 0.15
    assert (logprobs.amax(-1) - expected)[-5:].max() < 0.3


def test_an_embedder_in_int8_stays_near_its_vectors_whatever_the_batch(released):
    folder = released("google/bert_uncased_L-2_H-128_A-2")
    texts = ["A quiet street.", "Prices rose again in March, the bank said.", "ZZZ !!! 9"]
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts[1], return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(folder)(**batch).last_hidden_state.detach()
    model = bertjax.load(folder, mesh="data=1", dtype="int8")
    together = model.embed(texts, pooling="first")[1]
    assert 1e-4 < np.linalg.norm(together - states[0, 0].numpy()) / states[0, 0].norm() < 0.05
    np.testing.assert_allclose(model.embed(texts[1], pooling="first"), together, atol=0.02)


def test_int8_is_for_use_alone():
    with pytest.raises(UserError, match="int8"):
        from_dict(ComputeConfig, {"dtype": "int8"})
    with pytest.raises(UserError, match="int8"):
        bertjax.load("any", dtype="int4")
