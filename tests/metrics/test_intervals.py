"""Weighted scores, baselines and intervals, against scikit-learn, scipy and seqeval."""

import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from bertjax import bootstrap, measures, metrics
from bertjax.evaluate import charts
from scripts import interval_coverage
from tests.support import exhaustive

N = 120


@pytest.fixture
def random():
    return np.random.default_rng(0)


def alone(labels):
    return [(label,) for label in labels]


def noisy(random, gold_NC):
    """Probabilities with many ties."""
    return (0.3 * gold_NC + 0.7 * random.random(gold_NC.shape)).round(1)


def test_each_class_has_scikit_learns_ranking_scores(random):
    gold = random.choice(["a", "b", "c", "new"], N).tolist()
    labels = ["c", "absent", "a", "b"]
    chances = noisy(random, np.equal.outer(gold, labels))
    scores = metrics.class_scores(gold, gold, labels, None, chances)["per_class"]
    for name, column in zip(labels, chances.T, strict=True):
        if name != "absent":
            true = np.equal(gold, name)
            assert scores[name]["roc_auc"] == pytest.approx(sk.roc_auc_score(true, column))
            wanted = sk.average_precision_score(true, column)
            assert scores[name]["average_precision"] == pytest.approx(wanted)
    for name in ("absent", "new"):
        assert scores[name]["roc_auc"] is scores[name]["average_precision"] is None


def test_a_set_without_the_positive_class_has_no_ranking_scores(caplog):
    scores = metrics.class_scores(["a"] * 3, ["a"] * 3, ["a", "b"], "b", np.full((3, 2), 0.5))
    assert scores["positive"] == "b" and not scores.keys() & {"roc_auc", "average_precision"}
    assert "There is no ROC AUC" in caplog.text


def test_two_classes_under_any_weights(random):
    true, weights = random.random(N) < 0.2, random.exponential(size=N)
    merits = noisy(random, true)
    given = merits > 0.55
    gold, predicted = (np.where(x, "yes", "no").tolist() for x in (true, given))

    def theirs(weights, given=given, merits=merits):
        options = {"sample_weight": weights}
        return {
            "accuracy": sk.accuracy_score(true, given, **options),
            "f1": sk.f1_score(true, given, **options),
            "macro_f1": sk.f1_score(true, given, average="macro", **options),
            "mcc": sk.matthews_corrcoef(true, given, **options),
            "precision": sk.precision_score(true, given, zero_division=0, **options),
            "recall": sk.recall_score(true, given, **options),
            "roc_auc": sk.roc_auc_score(true, merits, **options),
            "average_precision": sk.average_precision_score(true, merits, **options),
        }

    measure = measures.classes(alone(gold), alone(predicted), "yes", merits)
    assert bootstrap.weighted(measure.scorer, weights) == pytest.approx(theirs(weights))
    both = np.stack([1 - merits, merits], 1)
    report = metrics.class_scores(gold, predicted, ["no", "yes"], "yes", both)
    assert {name: report[name] for name in theirs(None)} == pytest.approx(theirs(None))
    never, always = (theirs(None, np.full(N, x), np.zeros(N)) for x in (False, True))
    assert measure.baselines == pytest.approx({k: max(x, always[k]) for k, x in never.items()})


def test_many_classes_under_any_weights(random):
    gold, weights = random.choice(list("abcde"), N), random.exponential(size=N)
    predicted = np.where(random.random(N) < 0.6, gold, random.choice(list("bcdef"), N))
    measure, options = measures.classes(alone(gold), alone(predicted)), {"sample_weight": weights}
    macro = sk.f1_score(gold, predicted, average="macro", **options)
    assert bootstrap.weighted(measure.scorer, weights) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(gold, predicted, **options),
            "f1": macro,
            "macro_f1": macro,
            "mcc": sk.matthews_corrcoef(gold, predicted, **options),
        }
    )
    best = max(sk.f1_score(gold, [name] * N, average="macro") for name in "abcde")
    assert measure.baselines["macro_f1"] == pytest.approx(best)


def test_labels_under_any_weights(random):
    true, names = random.random((N, 3)) < [0.7, 0.45, 0.05], np.array(["a", "b", "c"])
    chances, weights = noisy(random, true), random.exponential(size=N)

    def theirs(given, chances, weights=None):
        options = {"sample_weight": weights}
        return {
            "f1": sk.f1_score(true, given, average="micro", **options),
            "macro_f1": sk.f1_score(true, given, average="macro", **options),
            "accuracy": sk.accuracy_score(true, given, **options),
            "average_precision": sk.average_precision_score(true, chances, **options),
        }

    given = chances > 0.5
    arguments = *([names[row].tolist() for row in x] for x in (true, given)), list("abc"), chances
    measure, report = measures.label_sets(*arguments), metrics.multilabel_scores(*arguments)
    found = bootstrap.weighted(measure.scorer, weights)
    assert {k: found[k] for k in measure.baselines} == pytest.approx(
        theirs(given, chances, weights)
    )
    assert {k: report[k] for k in measure.baselines} == pytest.approx(theirs(given, chances))
    wanted = sk.roc_auc_score(true, chances, average=None)
    assert [each["roc_auc"] for each in report["per_class"].values()] == pytest.approx(wanted)
    constants = itertools.product([False, True], repeat=3)
    each = [theirs(np.tile(row, (N, 1)), np.zeros((N, 3))) for row in constants]
    assert measure.baselines == pytest.approx({k: max(x[k] for x in each) for k in each[0]})


def test_whole_weights_are_repeated_examples(random):
    from seqeval import metrics as seqeval

    times = random.integers(1, 4, N)
    gold, given = random.integers(5, size=N) + 1e6, random.normal(size=N).round(1) + 1e6
    a, b = gold.repeat(times), given.repeat(times)
    measure = measures.numbers(gold, given)
    assert bootstrap.weighted(measure.scorer, times.astype(float)) == pytest.approx(
        {
            "pearson": stats.pearsonr(a, b).statistic,
            "spearman": stats.spearmanr(a, b).statistic,
            "mse": sk.mean_squared_error(a, b),
            "mae": sk.mean_absolute_error(a, b),
        }
    )
    assert measure.baselines["mse"] == pytest.approx(sk.mean_squared_error(gold, [gold.mean()] * N))

    tags = random.choice(["O", "B-X", "I-X", "B-Y"], (2, N, 4))
    spans = ([metrics.entity_spans(row) for row in side.tolist()] for side in tags)
    a, b = tags.repeat(times, 1).tolist()
    measure = measures.joined(measures.entities(*spans), measures.words(*tags.tolist()))
    assert bootstrap.weighted(measure.scorer, times.astype(float)) == pytest.approx(
        {
            "f1": seqeval.f1_score(a, b),
            "precision": seqeval.precision_score(a, b),
            "recall": seqeval.recall_score(a, b),
            "macro_f1": seqeval.f1_score(a, b, average="macro"),
            "accuracy": seqeval.accuracy_score(a, b),
        }
    )


def test_the_baseline_of_a_search_is_the_mean_over_all_orders():
    grades, orders = {"a": 2, "b": 1, "c": 0, "lost": 1}, list(itertools.permutations("abcde"))
    wanted = metrics.retrieval_scores(orders, [grades] * len(orders), (1, 3, 10))
    assert measures.random_search(grades, "abcde", 5, (1, 3, 10)) == pytest.approx(wanted)


def test_the_baseline_of_answers_is_the_better_trivial_one():
    contexts = ["red cat sat", "old dog"]
    answered = measures.answers([["red"], ["dog"]], ["", ""], contexts, "squad")
    assert answered.baselines == pytest.approx({"exact_match": 0, "f1": (1 / 2 + 2 / 3) / 2})
    silent = measures.answers([["red"], []], ["", ""], contexts, "squad")
    assert (silent.baseline, silent.baselines["f1"]) == ("never answers", 0.5)


def test_a_mean_has_scipys_interval(random):
    values = random.gamma(3, size=2000)
    theirs = stats.bootstrap([values], np.mean, n_resamples=2000).confidence_interval
    ours = bootstrap.mean_interval(values, bounded=False)
    assert ours == pytest.approx(theirs, abs=(theirs.high - theirs.low) / 8)
    assert ours == bootstrap.mean_interval(values, bounded=False)
    assert bootstrap.mean_interval([1, 0, 1, 1]) is None


def test_a_class_that_is_never_found_has_jeffreys_interval():
    measure = measures.classes(alone("b" * 10 + "a" * 990), alone("a" * 1000), "b")
    low, high = bootstrap.intervals(measure.scorer, [""] * 1000)["recall"]
    assert (low, high) == (0, pytest.approx(stats.beta.ppf(0.975, 0.5, 10.5), abs=0.03))


def test_copies_in_a_group_do_not_narrow_an_interval(random):
    values = random.normal(size=50)
    grouped = bootstrap.mean_interval(values.repeat(20), np.arange(50).repeat(20).tolist(), False)
    assert grouped == pytest.approx(bootstrap.mean_interval(values, bounded=False))


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (2, 0), (12, 7), (12, 0), (40, 15)])
def test_a_difference_is_clear_when_mcnemars_test_says_so(wins, losses):
    first, second = ([1] * a + [0] * b + [1, 0] * 200 for a, b in ((0, wins), (wins, 0)))
    first, second = first + [1] * losses, second + [0] * losses
    scorers = (bootstrap.means({"accuracy": side}) for side in (first, second))
    gains, intervals = bootstrap.differences(*scorers, [""] * len(first))
    assert gains["accuracy"] == pytest.approx((wins - losses) / len(first))
    is_clear = wins > 0 and stats.binomtest(wins, wins + losses).pvalue < 0.05
    assert (intervals["accuracy"][0] > 0) == is_clear


def ranked(true, merits):
    gold, given = (alone(np.where(x, "yes", "no").tolist()) for x in (true, merits > 0.5))
    return measures.classes(gold, given, "yes", merits).scorer


def test_models_that_rank_alike_do_not_differ_and_one_swap_is_no_certain_gain():
    true, groups = np.arange(N) < 10, [""] * N
    merits = np.linspace(1, 0, N)
    swapped = merits[[*range(9), 10, 9, *range(11, N)]]
    labelled = measures.label_sets(*[[["a"] * int(x) for x in true]] * 2, ["a"], swapped[:, None])
    assert bootstrap.differences(*[labelled.scorer] * 2, groups)[1]["average_precision"] == [0, 0]
    same = bootstrap.differences(ranked(true, swapped), ranked(true, swapped**2), groups)[1]
    close = bootstrap.differences(ranked(true, swapped), ranked(true, merits), groups)[1]
    for name in ("roc_auc", "average_precision"):
        assert same[name] == [0, 0] and -0.05 < close[name][0] < 0 < close[name][1] < 0.1


def test_the_charts_points_are_scikit_learns(random):
    true = random.random(N) < 0.3
    chances = noisy(random, true)
    said, seen, _ = zip(*charts.calibration_bins(chances, true), strict=True)
    np.testing.assert_allclose([seen, said], calibration_curve(true, chances, n_bins=charts.BINS))
    curve = charts.curve("a", true, chances, None)
    area = np.diff(curve.recall_P, prepend=0) @ curve.precision_P
    assert area == pytest.approx(sk.average_precision_score(true, chances))


@pytest.mark.parametrize(
    "case", ["means", "groups", *map(exhaustive, ["rare", "three", "labels", "pair"])]
)
def test_intervals_hold_the_true_score_about_95_times_in_100(case):
    assert all(0.9 <= share <= 0.995 for share in interval_coverage.coverage(case, 200).values())
