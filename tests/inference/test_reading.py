"""fill_mask, score, embed and attention, against transformers."""

import itertools
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bertjax
from bertjax import UserError
from bertjax.batching.examples import windows
from tests import oracle

MULTILINGUAL, GPT2 = "google-bert/bert-base-multilingual-cased", "openai-community/gpt2"
TEXTS = ["他住在北京，每天骑自行车上班。", "Kowalczyk left Zürich.", "東京タワーへ", "a"]


def assert_close(what, ours, theirs):
    """To 1e-4, or to that share of the largest value where it is above 1."""
    theirs = np.asarray(theirs)
    assert np.shape(ours) == theirs.shape
    error = np.abs(ours - theirs).max()
    print(f"{what}: largest error {error:.1e}, in values up to {np.abs(theirs).max():.1f}")
    assert error < 1e-4 * max(1, np.abs(theirs).max())


def test_fill_mask_matches_transformers(with_reference):
    model, reference, tokenizer = with_reference(MULTILINGUAL)
    texts = ["中国的首都是[MASK][MASK]。", "Paris is the [MASK] of France."]
    for text, masks in zip(texts, model.fill_mask(texts, top_k=7), strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        logits = reference(**inputs).prediction_logits[inputs.input_ids == tokenizer.mask_token_id]
        best = logits.softmax(-1).topk(7)
        assert [[c.token for c in mask] for mask in masks] == [
            tokenizer.convert_ids_to_tokens(row) for row in best.indices.tolist()
        ]
        assert_close("fill-mask", [[c.probability for c in mask] for mask in masks], best.values)


def pseudo_log_likelihood(reference, ids, mask, positions):
    copies, at = oracle.tensor([ids] * len(positions)), (range(len(positions)), list(positions))
    labels = copies[at].clone()
    copies[at] = mask
    return reference(copies).prediction_logits[at].log_softmax(-1)[at[0], labels]


def test_pseudo_log_likelihood_matches_transformers(with_reference):
    model, reference, tokenizer = with_reference(MULTILINGUAL)
    for text, score in zip(TEXTS, model.score(TEXTS), strict=True):
        ids = tokenizer(text).input_ids
        expected = pseudo_log_likelihood(
            reference, ids, tokenizer.mask_token_id, range(1, len(ids) - 1)
        )
        assert (score.ids, score.tokens) == (ids[1:-1], len(ids) - 2)
        assert_close("BERT's score", score.logprobs, expected)
        assert score.logprob == pytest.approx(expected.sum().item(), rel=1e-4)


def test_gpt2_scores_match_transformers(with_reference):
    model, reference, tokenizer = with_reference(GPT2)
    for text, score in zip(TEXTS, model.score(TEXTS), strict=True):
        ids = oracle.tensor([50256, *tokenizer(text).input_ids])
        expected = reference(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert_close("GPT-2's score", score.logprobs, expected)
    assert vars(model.score("")) == {"logprob": 0, "tokens": 0, "ids": [], "logprobs": []}


@pytest.mark.parametrize("name", [MULTILINGUAL, GPT2])
def test_features_and_attention_match_transformers(with_reference, name):
    model, reference, tokenizer = with_reference(name)
    inner = slice(1, -1) if name == MULTILINGUAL else slice(None)
    layers = [0, 6, -1]
    ours = zip(
        model.embed(TEXTS, level="token", layers=layers),
        model.embed(TEXTS, level="word", layers=layers),
        model.embed(TEXTS, layers=layers),
        strict=True,
    )
    for text, (tokens, words, whole) in zip(TEXTS, ours, strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        output = reference.base_model(**inputs, output_hidden_states=True, output_attentions=True)
        states = torch.cat([output.hidden_states[layer][0] for layer in layers], dim=-1)
        word_ids = np.array(inputs.word_ids()[inner])
        assert_close("tokens", tokens, states[inner])
        assert_close(
            "words", words, [states[inner][word_ids == w].mean(0) for w in np.unique(word_ids)]
        )
        assert_close("text", whole, states.mean(0))
        assert_close("attention", model.attention(text).weights, torch.cat(output.attentions))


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


@given(
    st.integers(0, 99),
    st.integers(1, 20),
    st.integers(1, 20),
    st.sampled_from(["left", "right", "both"]),
)
def test_windows_keep_each_token_once(count, size, stride, direction):
    spans = windows(count, size, min(size, stride), direction)
    assert [at for span in spans for at in range(span.first, span.last)] == list(range(count))
    assert all(s.start <= s.first <= s.last <= s.end <= s.start + size for s in spans)


@pytest.mark.parametrize(
    ("mesh", "stride"), [("data=1", 32), ("data=1", 5), ("data=4,tensor=2", None)]
)
def test_pitfall_39_a_long_text_is_scored_once_and_without_the_padding_rows(small, mesh, stride):
    _, reference, model = small("gpt2", mesh)
    stream, expected = [50256, *range(100, 175)], []
    for at in range(1, len(stream)):
        start = next(s for s in range(0, at, stride or 16) if at - s <= 32)
        logits = reference(oracle.tensor([stream[start:at]])).logits[0, -1, :50257]
        expected.append(logits.log_softmax(-1)[stream[at]])
    assert_close("windows", model.score(stream[1:], stride=stride).logprobs, expected)


def test_pitfall_38_a_long_text_is_an_error_for_bert_unless_windows_are_asked_for(small):
    _, reference, model = small("bert")
    ids = list(range(2000, 2040))
    for method in (
        model.embed,
        model.score,
        model.attention,
        lambda _: model.fill_mask("[MASK] " * 40),
    ):
        with pytest.raises(UserError, match=r"42 tokens with \[CLS\] and \[SEP\].* 32 at most"):
            method(ids)
    first, second = ([101, *part, 102] for part in (ids[:30], ids[15:]))
    states = [
        reference.bert(oracle.tensor([each])).last_hidden_state[0] for each in (first, second)
    ]
    kept = torch.cat([states[0][:23], states[1][8:]])
    assert_close("tokens", model.embed(ids, level="token", window=True), kept[1:-1])
    assert_close("text", model.embed(ids, window=True), kept.mean(0))
    parts = ((first, range(1, 23)), (second, range(8, 26)))
    expected = torch.cat([pseudo_log_likelihood(reference, each, 103, at) for each, at in parts])
    assert_close("score", model.score(ids, window=True).logprobs, expected)


def test_pitfall_5_special_spellings_are_text_except_a_mask_to_fill(small):
    model = small("bert")[2]
    assert model.score("a [SEP] b").ids == [1037, 1031, 19802, 1033, 1038]
    assert 103 not in model.score("[MASK]").ids
    assert model.fill_mask("[MASK] [SEP]") == model.fill_mask("[MASK] [ sep ]")
    assert small("gpt2")[2].score("a<|endoftext|>b").ids == [
        64,
        27,
        91,
        437,
        1659,
        5239,
        91,
        29,
        65,
    ]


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


def test_short_texts_beside_a_long_one_match_transformers(with_reference):
    model, reference, tokenizer = with_reference("google/bert_uncased_L-2_H-128_A-2")
    texts = [f"{number} sheep " * (200 if number == 7 else 1 + number % 9) for number in range(300)]
    vectors = model.embed(texts)
    for number in range(0, 300, 7):
        states = reference.bert(**tokenizer(texts[number], return_tensors="pt")).last_hidden_state
        assert_close("text", vectors[number], states[0].mean(0))


def test_empty_inputs_keep_their_places(small):
    model = small("gpt2")[2]
    assert [len(rows) for rows in model.embed(["", "a b", ""], level="word")] == [0, 2, 0]
    assert model.embed(["", "a"]).shape == (2, 24)
    assert model.embed([]).shape == (0, 24)
    assert [score.tokens for score in model.score(["", "a b", "", "c"])] == [0, 2, 0, 1]


def test_pitfall_35_a_model_without_the_head_is_not_scored_with_a_random_one(small, tmp_path):
    folder, reference, _ = small("bert")
    reference.bert.save_pretrained(tmp_path)
    shutil.copy(folder / "vocab.txt", tmp_path)
    model = bertjax.load(tmp_path, mesh="data=1")
    assert model.embed("a").shape == (24,)
    for method in (model.score, model.fill_mask):
        with pytest.raises(UserError, match=r"no cls\.predictions tensors"):
            method("[MASK]")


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


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("gpt2", lambda model: model.fill_mask("[MASK]"), "Use generate"),
        ("bert", lambda model: model.fill_mask(["[MASK]", "none"]), r"Input 2 has no \[MASK\]"),
        ("bert", lambda model: model.embed("a", layers=[3]), r"0 \(the embeddings\) to 2"),
        ("bert", lambda model: model.embed(["a", None]), "Input 2 is None"),
        ("gpt2", lambda model: model.score("a", stride=33), "stride is 33"),
    ],
)
def test_mistakes_are_named(small, family, call, message):
    with pytest.raises(UserError, match=message):
        call(small(family)[2])


def test_a_bert_decoder_scores_through_its_own_head(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("bert"), tmp_path / "decoder")
    config = transformers.AutoConfig.from_pretrained(folder, is_decoder=True, initializer_range=0.3)
    peer = transformers.BertLMHeadModel(config).eval()
    peer.save_pretrained(folder)
    model = bertjax.load(folder, mesh="data=1")
    score = model.score("the red cat sat")
    logits = peer(torch.tensor([[model.tokenizer.separator, *score.ids[:-1]]])).logits[0]
    expected = logits.log_softmax(-1)[range(4), score.ids].tolist()
    assert score.logprobs == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="can only score"):
        model.generate("the")
