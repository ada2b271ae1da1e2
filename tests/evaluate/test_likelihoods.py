"""Perplexity, LAMBADA and multiple choice, against transformers."""

import gzip
import json
import math

import numpy as np
import pytest
import transformers

from bertjax.cli import reports
from bertjax.config import EvaluateConfig
from bertjax.evaluate import choices, lambada, likelihood, perplexity
from bertjax.evaluate.protocol import Trial
from bertjax.evaluate.zero_shot import PROTOCOLS
from tests.evaluate import recipes
from tests.evaluate.miniatures import PASSAGES, WIKITEXT
from tests.support import exhaustive

pytestmark = pytest.mark.usefixtures("quick_compiles")

GPT2 = "openai-community/gpt2"
ARTICLES = [
    ' = Red Road =\n\nThe red road (old name: "Mat Way") is 1,200 m long.\n\n== Cats ==\n\n'
    "A blue-green cat sat on the road, by Zoë's dog.\n",
    " = Old Mat =\n\nThe old mat ran on.\n",
]


def test_each_denominator_and_each_lambada_score_has_its_own_name():
    counts = {"tokens": 6, "words": 4, "bytes": 24, "characters": 12}
    report = perplexity.perplexities(12.0, counts, "word")
    assert report["perplexity"] == report["word_perplexity"] == pytest.approx(20.09, abs=0.005)
    assert report["token_perplexity"] == pytest.approx(7.39, abs=0.005)
    assert report["bits_per_character"] == 2 * report["bits_per_byte"] == pytest.approx(1.442695)
    five_tokens = np.array([[-1.0, 0, 0]] * 4 + [[-1.0, 1, 1]])
    after_a_stop_word = np.array([[-1.0, 0, 1], [0.0, 1, 0]])
    wrong = lambada.metrics([five_tokens])
    assert (wrong["accuracy"], wrong["last_token_accuracy"], wrong["filtered_accuracy"]) == (
        0,
        1,
        0,
    )
    filtered = lambada.metrics([after_a_stop_word])
    assert (filtered["accuracy"], filtered["filtered_accuracy"]) == (0, 1)


@pytest.mark.parametrize("mesh", ["data=1", exhaustive("data=2,fsdp=2,tensor=2")])
def test_overlapping_windows_score_each_token_once(evaluate, gpt, mesh):
    report = evaluate("wikitext2", length=16, stride=5, detokenize=False, mesh=mesh)
    stream, nats = [0, *gpt.tokenizer.encode(WIKITEXT)], 0.0
    for at in range(1, len(stream)):
        start = 5 * math.ceil(max(0, at - 16) / 5)
        nats -= recipes.logprobs(gpt.model, stream[start : at + 1])[-1].item()
    words, size = len(WIKITEXT.split()) + 12, len(WIKITEXT.encode())
    assert (report["tokens"], report["words"], report["bytes"]) == (len(stream) - 1, words, size)
    assert report["perplexity"] == pytest.approx(math.exp(nats / words), rel=1e-4)
    assert report["bits_per_byte"] == pytest.approx(nats / size / math.log(2), rel=1e-5)
    printed = reports.report(report)
    for part in ("per word", "stride: 5", "length: 16", "detokenizer: none", "not the whole"):
        assert part in printed


@pytest.mark.parametrize("stride", [16, exhaustive(8)])
def test_joined_rows_is_the_hugging_face_guide(evaluate, gpt, stride):
    report = evaluate("wikitext2", variant="joined-rows", length=16, stride=stride, limit=9)
    lines = WIKITEXT.splitlines(keepends=True)[:9]
    expected, count = recipes.guide_perplexity(gpt.model, gpt.tokenizer, lines, 16, stride)
    assert report["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert (report["tokens"], report["denominator"], report["n"]) == (count, "token", 9)
    assert (report["unscored_tokens"] == 1) == (stride == 8)


def test_articles_is_the_harness(evaluate, gpt):
    report = evaluate("wikitext103", variant="articles", length=16)
    nats = sum(recipes.harness_nats(gpt.model, gpt.tokenizer.encode(x), 16) for x in ARTICLES)
    words = len(WIKITEXT.split()) + 2 * len(ARTICLES)
    assert report["perplexity"] == pytest.approx(math.exp(nats / words), rel=1e-4)


def test_the_wikitext_variants_have_the_published_counts(data_path, released_tokenizer):
    items = perplexity.read_lines(data_path("wikitext-2-raw/wiki.test.raw.gz"), "test", None)
    lines, variants = [item.texts[0] for item in items], perplexity.VARIANTS
    [joined] = variants["joined-rows"].texts(lines)
    assert len(released_tokenizer(GPT2).encode(joined).ids) == 287_644
    assert variants["whole"].words(lines, []) == 245_569
    assert len(variants["articles"].texts(lines)) == 62


def test_lambada_is_the_harness_and_the_last_token_script(evaluate, tiny_model, caplog):
    """An untrained model with small weights repeats its last token."""
    folder = tiny_model("gpt2")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).requires_grad_(False)
    expected = recipes.lambada(model, transformers.AutoTokenizer.from_pretrained(folder), PASSAGES)
    report = evaluate("lambada", model=str(folder))
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    # The filter bars the "the" that one passage ends in.
    assert 0 < report["filtered_accuracy"] < report["accuracy"] < report["last_token_accuracy"] < 1
    assert report["cut"] == 1 and "1 of 5 passages were cut" in caplog.text


def test_the_filter_bars_stop_words_and_punctuation_but_no_name(released_tokenizer):
    tokenizer = released_tokenizer(GPT2)
    barred_V = lambada.stop_tokens(tokenizer)
    texts = [" the", " I", ",", "\n", " Will", " signs"]
    assert [barred_V[tokenizer.encode(text).ids[0]] for text in texts] == [1, 1, 1, 1, 0, 0]


def test_an_ending_longer_than_the_context_is_scored_whole(gpt):
    trial = Trial(PROTOCOLS["hellaswag"], EvaluateConfig(model=gpt.folder, mesh="data=1", length=8))
    ids = list(range(1, 31))
    endings = [likelihood.Ending(ids, first) for first in (10, 27, 30)]
    long, short, empty = likelihood.ending_scores(trial, endings)
    assert (len(long), len(empty)) == (20, 0)
    np.testing.assert_allclose(long[:3], recipes.logprobs(gpt.model, ids[4:13])[-3:], atol=1e-5)
    np.testing.assert_allclose(short, recipes.logprobs(gpt.model, ids[-9:])[-3:], atol=1e-5)


@pytest.fixture
def judged(monkeypatch):
    """The scores that each accuracy was worked out from."""
    seen, accuracy = [], choices._right
    monkeypatch.setattr(choices, "_right", lambda i, s: seen.append(s) or accuracy(i, s))
    return seen


def total(gpt, context, ending, opening=()):
    ids = [*opening, *gpt.tokenizer.encode(context + ending)]
    return recipes.logprobs(gpt.model, ids)[-len(gpt.tokenizer.encode(ending)) :].sum().item()


def test_cbt_scores_the_candidate_and_the_rest_of_its_sentence(evaluate, gpt, judged):
    report = evaluate("cbt-cn")
    around = [(" \"The dog didn't see", '," I said.'), ("", " sat on."), (" By the", "!")]
    story, words = " ".join(["Go."] * 20), ["cat", "mat", "road"]
    expected = [[total(gpt, story + a, f" {word}{b}") for word in words] for a, b in around]
    np.testing.assert_allclose(judged[0], expected, atol=1e-4)
    assert report["accuracy"] == np.mean(np.argmax(expected, 1) == [0, 1, 2])
    assert (report["split"], report["cut"]) == ("dev", 0)


def test_winograd_is_scored_in_part_and_in_full(evaluate, gpt, judged):
    report = evaluate("winograd")
    schemas = [
        ("The cat sat on the mat because ", ["the cat", "the mat"], " was old."),
        ("The dog ran by Ann. ", ["The dog", "The road"], " was new."),
        ("Ann met Sue by ", ["Ann's", "Sue's"], " red mat."),
        ("The dog saw a cat and ran by ", ["the dog", "the cat"], "."),
    ]
    partial = [[total(gpt, a + word, b, [0]) for word in words] for a, words, b in schemas]
    full = [[total(gpt, "", a + word + b, [0]) for word in words] for a, words, b in schemas]
    np.testing.assert_allclose(judged, [partial, full], atol=1e-4)
    for name, expected in (("accuracy", partial), ("full_accuracy", full)):
        assert report[name] == np.mean(np.argmax(expected, 1) == [1, 0, 0, 1])


def test_hellaswag_is_scored_plain_and_by_character(evaluate, gpt):
    report = evaluate("hellaswag")
    endings = ["sat.", "ran by the old road on a green mat", " is a cat.", "qzqz"]
    contexts = ["Sitting: A dog ran. The cat", "Sitting: Mats. Sit"]
    plain = np.array([[total(gpt, x, f" {ending}") for ending in endings] for x in contexts])
    assert report["accuracy"] == np.mean(plain.argmax(1) == 1) == 0
    by_character = plain / list(map(len, endings))
    assert report["normalized_accuracy"] == np.mean(by_character.argmax(1) == 1) == 1


@pytest.mark.exhaustive
def test_released_gpt2_agrees_with_transformers(evaluate, released, data_path, tmp_path):
    folder = str(released(GPT2))
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wiki = data_path("wikitext-2-raw/wiki.test.raw.gz")
    lines = gzip.decompress(wiki.read_bytes()).decode().splitlines(keepends=True)[:30]
    report = evaluate("wikitext2", model=folder, data=str(wiki), variant="joined-rows", limit=30)
    expected, count = recipes.guide_perplexity(model, tokenizer, lines, 1024, 1024)
    print(f"{count} tokens: {report['perplexity']} and {expected}")
    assert report["tokens"] == count > 1024
    assert report["perplexity"] == pytest.approx(expected, rel=1e-4)

    content = gzip.decompress(data_path("lambada/lambada_test.jsonl.gz").read_bytes())
    rows = content.splitlines(keepends=True)[:20]
    (tmp_path / "some.jsonl").write_bytes(b"".join(rows))
    report = evaluate("lambada", model=folder, data=str(tmp_path / "some.jsonl"))
    expected = recipes.lambada(model, tokenizer, [json.loads(row)["text"] for row in rows])
    print(report, expected)
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-3)
