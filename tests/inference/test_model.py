"""The loaded model as Python sees it: keywords, types, tables and weights."""

import dataclasses
import inspect
import subprocess
import sys
import typing

import jax
import numpy as np
import pyarrow as pa
import pytest
import torch

import bertjax
from bertjax import UserError
from bertjax.config import Features, Predicting, Sampling
from bertjax.config.finetuning import threshold_values
from bertjax.inference.model import Model
from tests import oracle
from tests.inference.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

METHODS = ["generate", "stream", "fill_mask", "score", "embed", "attention", "predict"]
TEXTS = ["the red cat sat", "a dog ran by the old road", "the new mat"]


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    assert not any(each.kind == each.VAR_KEYWORD for each in parameters)
    return {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}


def is_vague(hint):
    if typing.get_origin(hint) is np.ndarray:  # NumPy leaves the shape as Any.
        return False
    return hint is typing.Any or any(map(is_vague, typing.get_args(hint)))


@pytest.mark.parametrize("name", METHODS)
def test_a_method_and_its_overloads_are_typed_and_agree(name):
    method = getattr(Model, name)
    assert method.__doc__
    for function in (method, *typing.get_overloads(method)):
        hints = typing.get_type_hints(function)
        assert hints.keys() == {*inspect.signature(function).parameters, "return"} - {"self"}
        assert not is_vague(hints["return"])
        assert keywords(method).keys() - keywords(function).keys() <= {"text_column"}
        for keyword, default in keywords(function).items():
            assert default in (keywords(method)[keyword], inspect.Parameter.empty)


@pytest.mark.parametrize(
    ("name", "config"),
    [("generate", Sampling), ("stream", Sampling), ("embed", Features), ("predict", Predicting)],
)
def test_a_methods_keywords_are_its_configs_fields(name, config):
    named = keywords(getattr(Model, name))
    named.pop("text_column", None)
    if "threshold" in named:  # The keyword takes a number or a dict, and the flag a list.
        named["threshold"] = threshold_values(named["threshold"])
    assert named == dataclasses.asdict(config())


@pytest.mark.parametrize("name", sorted({*bertjax.__all__} - {"__version__"}))
def test_a_public_name_is_documented_and_an_entry_point_says_what_it_returns(name):
    public = getattr(bertjax, name)
    assert public.__doc__
    if run := getattr(public, "run", None):
        assert run.__doc__
        # These two give back the user's own columns, whatever they are.
        assert not is_vague(typing.get_type_hints(run)["return"]) or name in ("predict", "rank")


def test_importing_bertjax_lists_the_entry_points_without_importing_jax():
    program = "import sys, bertjax; assert 'finetune' in dir(bertjax) and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("bert", lambda model: model.generate("a"), "is a BERT"),
        ("gpt2", lambda model: model.generate("a", temperatur=1), "Did you mean temperature"),
        ("gpt2", lambda model: model.stream("a", do_sample=False), "temperature=0 is greedy"),
        ("gpt2", lambda model: model.generate("a", top_p=0), "top_p is 0"),
        ("gpt2", lambda model: model.generate("a", stop=""), "stop string is empty"),
        ("gpt2", lambda model: model.score("a", strides=2), "score has no keyword strides. Did"),
        ("gpt2", lambda model: model.score("a", stride="2"), "a whole number, not '2'"),
        ("gpt2", lambda model: model.embed("a", level="words"), "Choose from: text, word, token"),
        ("gpt2", lambda model: model.embed("a", level="token", pooling="last"), "pools nothing"),
        ("gpt2", lambda model: model.embed("a", level="word", prompt="b"), "for a text's vector"),
        ("gpt2", lambda model: model.embed("a", prompt_name="query"), "itself with --prompt"),
        ("gpt2", lambda model: model.embed({"text": ["a"]}), "Input 1 is {'text'"),
        ("gpt2", lambda model: model.embed(["a"], text_column="x"), "is for a DataFrame"),
        ("gpt2", lambda model: model.embed([{"text": "a"}, {"text": None}]), "row 2"),
    ],
)
def test_a_wrong_call_is_named(small, family, call, message):
    with pytest.raises(UserError, match=message):
        call(small(family)[2])


@pytest.fixture(scope="module")
def classifier(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    (folder / "vocab.txt").write_text((tiny_model("bert") / "vocab.txt").read_text())
    oracle.random_model("bert", architecture="BertForSequenceClassification").save_pretrained(
        folder
    )
    return bertjax.load(folder, mesh="data=1")


def data_frame(rows):
    import pandas

    return pandas.DataFrame(rows, index=range(len(rows), 0, -1))


ROWS = [{"id": number, "text": text, "stars": 3.5, "day": 7} for number, text in enumerate(TEXTS)]
FORMS = {
    "DataFrame": data_frame,
    "Arrow table": pa.Table.from_pylist,
    "list of dicts": list,
    "Series": lambda rows: data_frame(rows)["text"],
    "Arrow column": lambda rows: pa.Table.from_pylist(rows)["text"],
    "array": lambda rows: np.array([row["text"] for row in rows]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_or_a_column_gives_a_result_for_each_row(small, classifier, form):
    given, model = FORMS[form](ROWS), small("gpt2")[2]
    assert classifier.predict(given) == classifier.predict(TEXTS)
    assert model.score(given) == model.score(TEXTS)
    assert [each.prompt for each in model.generate(given, max_new_tokens=0)] == TEXTS
    np.testing.assert_array_equal(model.embed(given), model.embed(TEXTS))


def test_text_column_picks_among_several_columns_of_text(small, classifier):
    rows = [{"text": "a cat", "reply": text} for text in TEXTS]
    assert classifier.predict(rows, text_column="reply") == classifier.predict(TEXTS)
    assert small("gpt2")[2].score(rows, text_column="reply") == small("gpt2")[2].score(TEXTS)


def test_a_prompt_and_its_completion_are_scored_alike_in_every_form(small):
    model, pairs = small("gpt2")[2], [("the cat", " sat"), ("the cat", " ran off")]
    rows = [{"id": 1, "completion": end, "prompt": start} for start, end in pairs]
    expected = model.score(pairs)
    assert [each.tokens for each in expected] == [1, 2]
    for given in (rows, data_frame(rows), iter(rows), np.array(pairs), [rows[0], [*pairs[1]]]):
        assert list(model.score(given)) == expected
    assert model.score(rows[0]) == model.score(pairs[0])
    assert model.score(rows[0]).ids == expected[0].ids
    renamed = [{"a": start, "b": end} for start, end in pairs]
    assert model.score(renamed, text_column=["a", "b"]) == expected


def test_a_row_without_text_keeps_its_place_among_the_predictions(classifier, caplog):
    first, missing, last = classifier.predict(data_frame([ROWS[0], {"id": 1}, ROWS[2]]))
    assert [first, last] == classifier.predict(TEXTS[::2])
    assert "row 2" in missing["error"]
    assert "1 row, of 3" in caplog.text


@pytest.mark.parametrize("name", ["score", "embed", "fill_mask", "attention", "predict"])
def test_unknown_tokens_are_logged(small, classifier, caplog, name):
    method = getattr(classifier if name == "predict" else small("bert")[2], name)
    mask = " [MASK]" * (name == "fill_mask")
    method(f"the cat{mask}")
    assert "unknown" not in caplog.text
    method(f"the cat 🙂{mask}")
    assert "unknown" in caplog.text


def test_assigned_parameters_are_used(byte_gpt2):
    folder, reference, _ = byte_gpt2
    model, ids = bertjax.load(folder, mesh="data=1"), [5, 6, 7]
    model.score(ids)
    model.generate(ids, max_new_tokens=1)
    model.params = jax.tree.map(lambda x: -np.asarray(x), model.params)
    negated = {name: -value for name, value in reference.named_parameters()}
    logits = torch.func.functional_call(reference, negated, oracle.tensor([[256, *ids]])).logits
    assert_close(
        "score", model.score(ids).logprobs, logits[0, :, :257].log_softmax(-1)[range(3), ids]
    )
    best = model.generate([256, *ids], max_new_tokens=1, temperature=0).ids
    assert best == [logits[0, -1, :257].argmax()]
    with pytest.raises(UserError, match="names or shapes"):
        model.params = model.params["encoder"]
