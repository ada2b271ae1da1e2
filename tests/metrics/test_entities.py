import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities

from bertjax.labelled.conll import read_conll
from bertjax.metrics import entity_spans, is_entity_scheme, tag_scores

TAGS = st.sampled_from(["O", *(f"{p}-{kind}" for p in "BIES" for kind in ("PER", "to-city"))])
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_agrees(gold, predicted):
    scores = tag_scores(gold, predicted)
    for key in ("f1", "precision", "recall", "accuracy"):
        assert scores[key] == pytest.approx(getattr(seqeval, f"{key}_score")(gold, predicted))
    if scores["per_class"]:
        report = seqeval.classification_report(gold, predicted, output_dict=True)
        assert scores["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])
        for kind, row in scores["per_class"].items():
            assert list(row.values()) == pytest.approx(list(report[kind].values()))
    return scores


@settings(max_examples=300)
@given(st.lists(TAGS, max_size=12))
def test_spans_agree_with_seqeval_however_ill_formed(tags):
    assert entity_spans(tags) == [(kind, a, b + 1) for kind, a, b in get_entities(tags)]


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=5))
def test_scores_agree_with_seqeval(sentences):
    assert_agrees(*([[pair[side] for pair in pairs] for pairs in sentences] for side in (0, 1)))


def test_scores_agree_with_seqeval_on_wikigold_with_noise(data_path):
    dataset, rng = (
        read_conll(str(data_path("ner-wikigold/wikigold.conll.txt.gz"))),
        random.Random(0),
    )
    gold = [list(item.label) for item in dataset.items]
    noisy = [[rng.choice(dataset.labels) if rng.random() < 0.05 else t for t in s] for s in gold]
    assert 0.5 < assert_agrees(gold, noisy)["f1"] < 0.9


def test_an_entity_ends_with_its_sentence():
    scores = tag_scores([["B-LOC"], ["B-LOC", "O"]], [["B-LOC"], ["I-LOC", "B-PER"]])
    assert (scores["precision"], scores["recall"], scores["accuracy"]) == (2 / 3, 1.0, 1 / 3)


def test_plain_tags_score_as_classes():
    assert not is_entity_scheme(["INTJ", "B-X"]) and not is_entity_scheme(["O"])
    assert is_entity_scheme(["O", "B", "I"]) and is_entity_scheme(["U-X", "L-X"])
    scores = tag_scores([["DET", "NOUN"], ["INTJ"]], [["DET", "NOUN"], ["NOUN"]], entities=False)
    assert scores["accuracy"] == 2 / 3 and "confusion" in scores


def test_a_word_without_a_tag_is_refused():
    with pytest.raises(ValueError):
        tag_scores([["O", "O"], ["O"]], [["O"], ["O", "O"]])
