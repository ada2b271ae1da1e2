"""Calibration and thresholds on invented logits, against scikit-learn and known values."""

import dataclasses

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve, precision_score, recall_score

from bertjax.cli import reports
from bertjax.config import ModelConfig, Predicting, TaskSpec
from bertjax.errors import UserError
from bertjax.inference.predicting import with_settings
from bertjax.labelled.items import Item
from bertjax.tasks.calibration import fit_temperature, fit_threshold
from bertjax.tasks.decisions import Goal, positive_of, read_goals
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import Scored, Setting

TWO = TaskSpec(kind="classify", labels=("ham", "spam"))
SEVERAL = TaskSpec(kind="multilabel", labels=("bug", "a=b", "recall"))


def task_of(spec, **changes):
    return make_task(Setting(dataclasses.replace(spec, **changes), ModelConfig(), None))


def scored(logits, labels):
    return [Scored(Item(("",), y), None, [x[None]]) for x, y in zip(logits, labels, strict=True)]


def predictions(task, dev):
    fitted = task_of(task.setting.spec, **task.calibrate(dev))
    return [fitted.predict(*each) for each in dev]


@pytest.mark.parametrize(
    "labels",
    [
        *[("1", "0"), ("1", "-1"), ("True", "False"), ("LABEL_1", "LABEL_0"), ("yes", "maybe")],
        *[("POSITIVE", "NEGATIVE"), ("spam", "not spam"), ("toxic", "non-toxic"), ("bug", "other")],
    ],
)
def test_the_positive_class_goes_by_its_name_in_any_order(labels):
    for order in (labels, labels[::-1]):
        assert task_of(TWO, labels=order).setting.positive == labels[0]


def test_otherwise_it_is_the_stored_one_or_the_second():
    assert positive_of(TaskSpec(kind="classify", labels=("1", "2"))) == "2"
    assert positive_of(TaskSpec(kind="multilabel", labels=("0", "1"))) is None
    stored = dataclasses.replace(TWO, positive="ham")
    assert with_settings(stored, Predicting(labels=("no", "yes")), ModelConfig()).positive == "no"


@pytest.mark.parametrize("seed", range(8))
def test_a_tuned_threshold_scores_as_scikit_learns_search(seed):
    random = np.random.default_rng(seed)
    gold = random.random(300) < 0.1
    probabilities = expit(np.round(random.normal(2 * gold - 2), 1))  # With ties.
    precision, recall, _ = precision_recall_curve(gold, probabilities)

    def said(*goal):
        return probabilities >= fit_threshold(probabilities, gold, Goal(*goal))

    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert f1_score(gold, said("f1", 0)) == pytest.approx(best)
    assert precision_score(gold, said("precision", 0.5)) >= 0.5
    assert recall_score(gold, said("precision", 0.5)) == recall[precision >= 0.5].max()
    assert recall_score(gold, said("recall", 0.8)) >= 0.8
    assert precision_score(gold, said("recall", 0.8)) == precision[recall >= 0.8].max()


@pytest.mark.parametrize(
    ("below", "above", "typed"), [(0.21, 0.43, "0.3"), (0.012561, 0.012567, "0.012564")]
)
def test_a_threshold_is_short_and_is_printed_whole(below, above, typed):
    found = fit_threshold(np.array([below, above]), np.array([0, 1]), Goal("f1", 0))
    shown = reports.report({"task": "regress", "data": "dev", "n": 2, "threshold": found})
    assert found == float(typed) and typed in shown.split()


def test_a_threshold_at_the_edges():
    probabilities, gold = np.array([0.0, 0.2, 0.8, 1.0]), np.array([1, 0, 1, 0])
    assert fit_threshold(probabilities, gold, Goal("recall", 1)) == 0
    assert fit_threshold(probabilities, gold, Goal("precision", 0.9)) == 0, "the best there is"
    assert fit_threshold(probabilities, np.array([0, 0, 1, 1]), Goal("f1", 0)) == pytest.approx(0.5)
    assert fit_threshold(probabilities, np.zeros(4), Goal("f1", 0)) is None


def test_two_weighted_classes_are_calibrated_as_by_a_logistic_regression():
    random = np.random.default_rng(0)
    true = random.normal(-3.5, 1.5, 20_000)
    gold, margins = random.random(len(true)) < expit(true), 2.5 * true + 2
    dev = scored(np.stack([-margins, margins], -1) / 2, np.where(gold, "spam", "ham"))
    made = predictions(task_of(TWO, calibrates=True, class_weights=(0.5, 10.0)), dev)
    theirs = LogisticRegression(C=1e9).fit(margins[:, None], gold).predict_proba(margins[:, None])
    ours = [each["probabilities"]["spam"] for each in made]
    np.testing.assert_allclose(ours, theirs[:, 1], atol=0.005)
    assert [each["label"] == "spam" for each in made] == list(margins > 0)


def test_a_known_temperature_and_shift_are_found_and_change_no_label():
    random, weights = np.random.default_rng(0), (1.0, 4.0, 9.0)
    true = random.normal([1, 0, -1], 1.5, (5000, 3))
    gold, logits = (true + random.gumbel(size=true.shape)).argmax(-1), 2 * true + np.log(weights)
    task = task_of(TWO, labels=tuple("abc"), calibrates=True, class_weights=weights)
    dev = scored(logits, np.array([*"abc"])[gold])
    assert task.calibrate(dev)["temperatures"] == pytest.approx([2], rel=0.05)
    made = predictions(task, dev)
    ours = [[*each["probabilities"].values()] for each in made]
    np.testing.assert_allclose(ours, softmax(true, -1), atol=0.05)
    assert ["abc".index(each["label"]) for each in made] == list(logits.argmax(-1))


@pytest.mark.parametrize("gold", [[0, 1], [0, 1] * 15, [1, 0], [1] * 30, []])
@pytest.mark.parametrize("size", [0.0, 0.5, 4.0])
def test_a_tiny_or_separable_set_gives_no_extreme_temperature(gold, size):
    logits = size * np.eye(2)[np.arange(len(gold)) % 2]
    temperature, shifts = fit_temperature(logits, np.array(gold, int), np.zeros(2))
    assert 0.15 < temperature < 8 and not shifts.any()


def test_each_label_has_its_own_calibration_and_threshold():
    random = np.random.default_rng(0)
    true = random.normal(-2, 2, (4000, 3))
    gold, weights = random.random(true.shape) < expit(true), (8.0, 1.0, 3.0)
    logits = true * [2, 1, 0.5] + np.log(weights)
    dev = scored(logits, [tuple(np.array(SEVERAL.labels)[row]) for row in gold])
    task = task_of(SEVERAL, calibrates=True, class_weights=weights, goals=("bug=f1", "a=b=0.9"))
    assert task.calibrate(dev)["temperatures"] == pytest.approx([2, 1, 0.5], rel=0.1)
    made = predictions(task, dev)
    ours = np.array([[*each["probabilities"].values()] for each in made])
    said = np.array([[label in each["labels"] for label in SEVERAL.labels] for each in made])
    np.testing.assert_allclose(ours.mean(0), gold.mean(0), atol=0.01)
    precision, recall, _ = precision_recall_curve(gold[:, 0], logits[:, 0])
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert f1_score(gold[:, 0], said[:, 0]) == pytest.approx(best)
    assert (said[:, 1] == (ours[:, 1] >= 0.9)).all() and (said[:, 2] == (logits[:, 2] > 0)).all()


def test_a_given_threshold_replaces_only_the_stored_ones_that_it_names():
    def given(spec, threshold):
        return with_settings(spec, Predicting(threshold=threshold), ModelConfig()).thresholds

    stored = dataclasses.replace(SEVERAL, thresholds=(0.1, 0.2, 0.3))
    assert given(stored, None) == (0.1, 0.2, 0.3)
    assert given(stored, {"recall": 0.7}) == (0.1, 0.2, 0.7)
    assert given(stored, ("BUG=0.9", 0.4)) == (0.9, 0.4, 0.4)
    assert given(TWO, 0.25) == given(TWO, "spam=0.25") == (0.75, 0.25)
    with pytest.raises(UserError, match="takes one number"):
        given(TaskSpec(kind="span"), "f1")


@pytest.mark.parametrize(
    ("spec", "words", "message"),
    [
        (TWO, [1.5], "above 0 and below 1"),
        (TWO, ["recall:90"], "at most 1"),
        (TWO, ["nan"], "Cannot read"),
        (TWO, ["accuracy:0.9"], "Cannot read"),
        (TWO, ["recall=0.9"], "Give recall:0.9"),
        (TWO, ["ham=0.3"], "positive class, which is spam"),
        (TWO, [0.3, "f1"], "two values for spam"),
        (SEVERAL, ["bugs=0.3"], "Did you mean bug"),
        (TaskSpec(kind="classify", labels=tuple("abc")), [0.3], "needs two classes"),
    ],
)
def test_a_threshold_that_cannot_be_meant_is_refused(spec, words, message):
    with pytest.raises(UserError, match=message):
        read_goals(words, spec)
