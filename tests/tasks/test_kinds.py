"""What each kind's record says of predictions, with no model behind them."""

import numpy as np
import pytest

from bertjax.config import ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.inference.notes import on_task
from bertjax.inference.predicting import as_line, evaluate, final_report
from bertjax.labelled.items import Answer, Dataset, Item
from bertjax.tasks.kinds import KINDS, kind_named, make_task
from bertjax.tasks.labelled import Encoded, Scored, Setting

RED, NONE = (Answer("red", 0),), ()
ENTITY = [("O", "B-x"), ("O", "O")]


def symptom(kind, gold, predicted):
    """Scores made-up predictions, and asks the kind whether they show any learning."""
    as_prediction = {
        "multilabel": lambda labels: {"labels": list(labels)},
        "tag": lambda tags: {"tags": tags, "entities": [tag for tag in tags if tag != "O"]},
        "span": lambda answer: {"answer": answer},
    }.get(kind, lambda label: {"label": label})
    labels = sorted({tag for tags in gold for tag in tags}) if kind == "tag" else "ab"
    task = make_task(Setting(TaskSpec(kind=kind, labels=tuple(labels)), ModelConfig(), None))
    items = [Item(("",), label, choices=("x", "y")) for label in gold]
    predictions = list(map(as_prediction, predicted))
    return KINDS[kind].learned_nothing(task.scores(items, predictions), items, predictions)


@pytest.mark.parametrize(
    ("kind", "gold", "predicted", "expected"),
    [
        ("classify", "aaab", "aaaa", "always predicting 'a'"),
        ("classify", "aaab", "bbbb", "always predicting 'a'"),
        ("classify", "aaaaaaab", "baaaaaaa", "always predicting 'a'"),
        ("classify", "ab" * 25, "ab" * 15 + "ba" * 10, "luck"),
        ("multilabel", [("a",), ("b",)] * 25, "ab" * 14 + "ba" * 11, "luck"),
        ("regress", [1.0, 2.0] * 25, [1.4, 1.6] * 15 + [1.6, 1.4] * 10, "luck"),
        ("multilabel", [("a",), ("b",)], [(), ()], "no label"),
        ("multilabel", [("a",), ("a", "b")], ["a", "a"], "the same labels"),
        ("regress", [1.0, 2.0, 3.0], [2.0, 2.001, 2.002], "the same number"),
        ("regress", [1.0, 2.0, 3.0], [3.0, 1.0, 2.0], "predicting the mean"),
        ("tag", ENTITY, [("O", "O")] * 2, "every word O"),
        ("tag", ENTITY, [("B-x", "O")] * 2, "none of the entities"),
        ("tag", [("NOUN", "NOUN", "VERB")], [("NOUN",) * 3], "always predicting 'NOUN'"),
        ("span", [RED, NONE], ["", ""], "no answer"),
        ("span", [RED] * 20 + [NONE] * 20, ["red"] + [""] * 39, "no answer"),
        ("span", [RED, NONE], ["blue", ""], "shares a word"),
        ("choice", [0, 1] * 25, [0, 1] * 15 + [1, 0] * 10, "luck"),
        ("choice", [0, 0, 1], [0, 0, 0], "always picking choice 1 of 2"),
    ],
)
def test_predictions_no_better_than_a_constant_are_described(kind, gold, predicted, expected):
    assert expected in symptom(kind, gold, predicted)


@pytest.mark.parametrize(
    ("kind", "gold", "predicted"),
    [
        ("classify", "aaab", "aaab"),
        ("classify", "abababab", "abababba"),  # Too few to prove it, but most are right.
        ("classify", "ab" * 500, "ab" * 300 + "ba" * 200),
        ("classify", "aaaaaaab", "aaaaabbb"),  # It gives up accuracy to find the rare class.
        ("classify", "aaaa", "aaaa"),  # A dev set of one class shows nothing.
        ("multilabel", [("a",), ("b",)], ["a", "b"]),
        ("multilabel", [("a",), ("a",)], ["a", "a"]),
        ("regress", [1.0, 2.0, 3.0], [1.5, 2.0, 2.5]),
        ("regress", [2.0, 2.0], [2.1, 2.1]),
        ("tag", ENTITY, ENTITY),
        ("span", [RED, RED, NONE], ["red", "", ""]),
        ("span", [NONE, NONE], ["", ""]),
        ("choice", [0, 0, 1], [0, 0, 1]),
    ],
)
def test_other_predictions_are_not_blamed(kind, gold, predicted):
    assert symptom(kind, gold, predicted) is None


@pytest.mark.parametrize(
    ("kind", "prediction", "line"),
    [
        ("classify", {"label": "a\nb", "probability": 0.5}, "a b  50.0%"),
        ("multilabel", {"labels": ["a"], "probabilities": {"a": 0.75, "b": 0.1}}, "a 75.0%"),
        ("multilabel", {"labels": [], "probabilities": {}}, "(none)"),
        ("regress", {"label": 2.5}, "2.5000"),
        ("tag", {"entities": [{"text": "Ada", "label": "PER"}]}, "Ada [PER]"),
        ("span", {"answer": "", "probability": 1.0}, "(no answer)  100.0%"),
        ("choice", {"label": 1, "choice": "y", "probability": 0.25}, "1: y  25.0%"),
    ],
)
def test_a_prediction_is_printed_on_one_line(kind, prediction, line):
    assert as_line(prediction, TaskSpec(kind=kind)) == line


def test_a_stored_kind_that_this_version_lacks_is_refused_with_the_choices():
    with pytest.raises(UserError, match=r"a parse task.*classify, multilabel"):
        kind_named("parse")


@pytest.mark.parametrize("ranked", [False, True])
def test_only_a_ranked_set_has_an_mrr(ranked):
    spec = TaskSpec(kind="classify", labels=("a", "b"))
    task = make_task(Setting(spec, ModelConfig(), None, positive="b", ranked=ranked))
    items = [Item(("query", text), label) for text, label in (("x", "a"), ("y", "b"))]
    outputs = ([np.array([[2.0, 0.0]])], [np.array([[0.0, 1.0]])])
    scored = [Scored(item, Encoded([]), each) for item, each in zip(items, outputs, strict=True)]
    dataset = Dataset("dev", "classify", items)
    report = final_report(task, dataset, evaluate(task, dataset, scored))
    assert (report["accuracy"], report.get("mrr")) == (1, 1 if ranked else None)
    assert report["baselines"].get("mrr") == (0.75 if ranked else None)


@pytest.mark.parametrize("most", [6, 5])
def test_an_evaluation_keeps_every_labels_probability_only_if_they_fit(monkeypatch, most):
    monkeypatch.setattr("bertjax.inference.predicting.MOST_PROBABILITIES", most)
    task = make_task(
        Setting(TaskSpec(kind="classify", labels=("a", "b", "c")), ModelConfig(), None)
    )
    items = [Item((label,), label) for label in "ab"]
    scored = (Scored(item, Encoded([]), [np.eye(3)[at : at + 1]]) for at, item in enumerate(items))
    report, predictions = evaluate(task, Dataset("dev", "classify", items), scored)
    assert [("probabilities" in each) for each in predictions] == [most == 6] * 2
    assert report["per_class"]["a"].get("roc_auc") == (1 if most == 6 else None)
    notes = on_task(report | {"task": "classify"})
    assert any("too large for roc_auc" in line for line in notes) == (most == 5)
