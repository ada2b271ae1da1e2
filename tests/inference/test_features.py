"""embed, attention and the bare module, on small random models."""

import itertools

import jax
import numpy as np
import pytest
import torch

from tests import oracle
from tests.inference.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(("combine", "reduce"), [("sum", torch.sum), ("mean", torch.mean)])
def test_layers_combine_and_tokens_pool(small, combine, reduce):
    _, reference, model = small("bert")
    states = reference.bert(
        oracle.tensor([[101, 4937, 2938, 2015, 102]]), output_hidden_states=True
    )
    expected = reduce(torch.cat(states.hidden_states[1:]), dim=0)
    settings = {"layers": [1, 2], "combine": combine}
    assert_close("first", model.embed([4937, 2938, 2015], pooling="first", **settings), expected[0])
    assert_close("last", model.embed([4937, 2938, 2015], pooling="last", **settings), expected[-1])
    tokens = model.embed("cat unaffable", level="token", **settings)
    for pooling, rows in (("first", [0, 1]), ("last", [0, -1])):
        assert_close(
            pooling,
            model.embed("cat unaffable", level="word", pooling=pooling, **settings),
            tokens[rows],
        )


@pytest.mark.parametrize("mesh", ["data=1", "data=8"])
def test_a_stream_of_many_texts_keeps_its_order_and_reads_only_a_little_ahead(small, mesh):
    _, reference, model = small("bert", mesh)
    asked = itertools.count()

    def text(number):
        return [2000 + number % 5000] * (number % 30)

    vectors = np.array(list(itertools.islice(model.embed(map(text, asked)), 2500)))
    assert next(asked) < 10_000
    for number in (0, 1, 29, 1234, 2499):
        states = reference.bert(oracle.tensor([[101, *text(number), 102]])).last_hidden_state
        assert_close("text", vectors[number], states[0].mean(0))


def test_empty_inputs_keep_their_places(small):
    model = small("gpt2")[2]
    assert [len(rows) for rows in model.embed(["", "a b", ""], level="word")] == [0, 2, 0]
    assert model.embed(["", "a"]).shape == (2, 24)
    assert model.embed([]).shape == (0, 24)
    assert [score.tokens for score in model.score(["", "a b", "", "c"])] == [0, 2, 0, 1]


def test_the_module_and_parameters_work_under_jit_and_grad(small):
    _, reference, model = small("gpt2")
    ids = np.array([model.tokenizer.encode("a small test").ids])

    def total(params):
        return model.module.apply({"params": params}, ids).hidden_RLD.sum()

    gradients = jax.jit(jax.grad(total))(model.params["encoder"])
    scale = reference.transformer.ln_f.weight.requires_grad_()
    [expected] = torch.autograd.grad(reference.transformer(oracle.tensor(ids))[0].sum(), scale)
    scale.requires_grad_(False)
    assert_close("gradient", gradients["final_norm"]["scale"], expected)


def test_a_heat_map_is_labelled_with_the_text_as_it_is(small, tmp_path):
    maps = small("gpt2")[2].attention("pay $$ now\n")
    figure = maps.plot(tmp_path / "map.png", layer=0, head=2)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [
        "pay",
        " $$",
        " now",
        "\\n",
    ]
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), maps.weights[0, 2])
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert sum(bool(axes.images) for axes in maps.plot().axes) == 3
