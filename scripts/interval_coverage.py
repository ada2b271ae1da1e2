"""How often the 95% intervals hold the true score, over many simulated test sets.

    python scripts/interval_coverage.py [--sets 1000] [CASE ...]

A case is a large population of labels and predictions. Its true scores are scikit-learn's and
scipy's over all of it, and each test set is a random sample.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats
from sklearn import metrics

from bertjax import bootstrap, measures

POPULATION = 400_000
Random = np.random.Generator


class Population(NamedTuple):
    truth: dict[str, float]
    intervals: Callable[[np.ndarray], dict[str, list[float]]]
    """Takes the indices of a sample."""
    units: int = POPULATION


def _alone(measure: Callable[[np.ndarray], measures.Measure]) -> Callable[..., Any]:
    return lambda at: bootstrap.intervals(measure(at).scorer, [""] * len(at))


def _classes(gold: np.ndarray, predicted: np.ndarray, *more: Any) -> measures.Measure:
    true, given = (side.astype(int).astype(str)[:, None].tolist() for side in (gold, predicted))
    return measures.classes(true, given, *more)


def _class_truth(gold: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    return {
        "accuracy": metrics.accuracy_score(gold, predicted),
        "macro_f1": metrics.f1_score(gold, predicted, average="macro"),
        "mcc": metrics.matthews_corrcoef(gold, predicted),
    }


def _positive_truth(gold: np.ndarray, merits: np.ndarray, cut: float) -> dict[str, float]:
    return _class_truth(gold, merits > cut) | {
        "f1": metrics.f1_score(gold, merits > cut),
        "precision": metrics.precision_score(gold, merits > cut),
        "recall": metrics.recall_score(gold, merits > cut),
        "roc_auc": metrics.roc_auc_score(gold, merits),
        "average_precision": metrics.average_precision_score(gold, merits),
    }


def two_classes(rate: float, gap: float, cut: float, random: Random) -> Population:
    gold = random.random(POPULATION) < rate
    merits = gap * gold + random.normal(size=POPULATION)
    measure = _alone(lambda at: _classes(gold[at], merits[at] > cut, "1", merits[at]))
    return Population(_positive_truth(gold, merits, cut), measure)


def many_classes(sizes: np.ndarray, random: Random) -> Population:
    gold, guess = random.choice(len(sizes), (2, POPULATION), p=sizes / sizes.sum())
    predicted = np.where(random.random(POPULATION) < 0.75, gold, guess)
    measure = _alone(lambda at: _classes(gold[at], predicted[at]))
    return Population(_class_truth(gold, predicted), measure)


def labels(random: Random) -> Population:
    gold = random.random((POPULATION, 8)) < np.geomspace(0.4, 0.02, 8)
    merits, names = 2.5 * gold + random.normal(size=gold.shape), np.array(list("abcdefgh"))
    given = merits > 1.7
    truth = {
        "f1": metrics.f1_score(gold, given, average="micro"),
        "macro_f1": metrics.f1_score(gold, given, average="macro"),
        "accuracy": metrics.accuracy_score(gold, given),
        "average_precision": metrics.average_precision_score(gold, merits),
    }

    def measure(at: np.ndarray) -> measures.Measure:
        true, predicted = ([names[row].tolist() for row in side[at]] for side in (gold, given))
        return measures.label_sets(true, predicted, names.tolist(), merits[at])

    return Population(truth, _alone(measure))


def entities(random: Random) -> Population:
    """Each of four places in a text may hold an entity, and some texts are harder than others."""
    gold = random.choice(4, (POPULATION, 4), p=[0.6, 0.2, 0.15, 0.05])
    is_wrong = random.random(gold.shape) < random.beta(1, 4, (POPULATION, 1))
    given = np.where(is_wrong, random.permutation(gold), gold)
    of = partial(
        metrics.precision_recall_fscore_support, gold.ravel(), given.ravel(), labels=[1, 2, 3]
    )
    truth = dict(zip(("precision", "recall", "f1"), of(average="micro"), strict=False))

    def spans(rows: np.ndarray) -> list[list[measures.Span]]:
        return [[(str(x), n, n + 1) for n, x in enumerate(row) if x] for row in rows.tolist()]

    measure = _alone(lambda at: measures.entities(spans(gold[at]), spans(given[at])))
    return Population(truth | {"macro_f1": of(average="macro")[2]}, measure)


def numbers(random: Random) -> Population:
    gold = random.uniform(0, 5, POPULATION).round(1)
    given = gold + random.normal(size=POPULATION)
    truth = {
        "pearson": stats.pearsonr(gold, given).statistic,
        "spearman": stats.spearmanr(gold, given).statistic,
        "mse": metrics.mean_squared_error(gold, given),
        "mae": metrics.mean_absolute_error(gold, given),
    }
    return Population(truth, _alone(lambda at: measures.numbers(gold[at], given[at])))


def means(random: Random) -> Population:
    """Scores from 0 to 1 for each example, as for answers, choices and searches."""
    exact = random.random(POPULATION) < 0.7
    values = {"exact_match": exact, "f1": np.where(exact, 1, random.beta(0.5, 1, POPULATION))}

    def intervals(at: np.ndarray) -> dict[str, list[float]]:
        return {name: bootstrap.mean_interval(x[at]) or [] for name, x in values.items()}

    return Population({name: x.mean() for name, x in values.items()}, intervals)


def texts(random: Random) -> Population:
    tokens = random.integers(5, 200, POPULATION)
    nats = tokens * random.gamma(20, 0.15, POPULATION)
    measure = _alone(lambda at: measures.likelihood(nats[at], tokens[at], tokens[at], 0.0))
    return Population({"perplexity": np.exp(nats.sum() / tokens.sum())}, measure)


def groups(is_known: bool, random: Random) -> Population:
    """A sample is of customers, who have 20 rows each and differ in how hard those are."""
    count = POPULATION // 20
    right = random.random((count, 20)) < special.expit(random.normal(1.5, 1.5, (count, 1)))

    def intervals(at: np.ndarray) -> dict[str, list[float]]:
        names = np.arange(len(at)).repeat(20).tolist() if is_known else None
        return {"accuracy": bootstrap.mean_interval(right[at].ravel(), names) or []}

    return Population({"accuracy": right.mean()}, intervals, count)


def pair(rate: float, random: Random) -> Population:
    """Two models that share most of their noise, of which the second is a little better."""
    gold, shared = random.random(POPULATION) < rate, 0.9 * random.normal(size=POPULATION)
    both = [gap * gold + shared + 0.44 * random.normal(size=POPULATION) for gap in (2.0, 2.2)]
    first, second = (_positive_truth(gold, merits, 1.5) for merits in both)

    def intervals(at: np.ndarray) -> dict[str, list[float]]:
        one, other = (_classes(gold[at], x[at] > 1.5, "1", x[at]).scorer for x in both)
        return bootstrap.differences(one, other, [""] * len(at))[1]

    return Population({name: second[name] - first[name] for name in first}, intervals)


# Each case's population, and the size of a test set.
CASES: dict[str, tuple[Callable[[Random], Population], int]] = {
    "even": (partial(two_classes, 0.5, 2.0, 1.0), 500),
    "rare": (partial(two_classes, 0.05, 2.0, 1.8), 500),
    "rarer": (partial(two_classes, 0.01, 3.0, 2.5), 1000),
    "seldom-found": (partial(two_classes, 0.05, 1.2, 2.7), 500),
    "three": (partial(many_classes, np.array([60, 37, 3])), 400),
    "hundred": (partial(many_classes, np.linspace(3, 1, 100)), 2000),
    "hundred-small": (partial(many_classes, np.linspace(3, 1, 100)), 500),
    "labels": (labels, 500),
    "entities": (entities, 300),
    "numbers": (numbers, 200),
    "means": (means, 100),
    "texts": (texts, 100),
    "groups": (partial(groups, True), 30),
    "groups-unknown": (partial(groups, False), 30),
    "pair": (partial(pair, 0.5), 500),
    "pair-rare": (partial(pair, 0.05), 500),
}


def coverage(case: str, sets: int) -> dict[str, float]:
    """Returns, for each score, the share of the test sets whose interval holds its true value."""
    (make, size), random = CASES[case], np.random.default_rng(1)
    population, held = make(random), Counter[str]()
    for _ in range(sets):
        found = population.intervals(random.integers(population.units, size=size))
        held.update(k for k, x in population.truth.items() if found[k][0] <= x <= found[k][1])
    return {name: held[name] / sets for name in population.truth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--sets", type=int, default=1000)
    options = parser.parse_args()
    for case in options.cases or CASES:
        shares = (f"{name} {share:.1%}" for name, share in coverage(case, options.sets).items())
        print(f"{case}: {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
