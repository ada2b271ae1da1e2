"""Each metric as a function of the examples' weights, for the bootstrap, and its trivial baseline.

With every weight 1, a scorer gives the values of metrics.py.
"""

import json
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from bertjax import metrics
from bertjax.bootstrap import PLAIN, Prior, Scorer, Values, means, share, together, weighted

Span = tuple[str, int, int]
BY_FREQUENCY = "guesses each token by how common it is here, which flatters it on a small file"
_OF_POSITIVE = ("f1", "precision", "recall", "average_precision")
_RANKING_PRIOR = 0.125
_MOST_RANKED = 2**24
"""With more examples than this in the labels' rankings, their mean precision has no interval."""


class Measure(NamedTuple):
    scorer: Scorer
    baselines: dict[str, float]
    """Each score of an answer that needs no model."""
    baseline: str
    """What that answer is, to follow "the baseline"."""
    basis: Mapping[str, Hashable] = {}
    """What a score counts, if the model has a say in it. Only like scores are compared."""


class _Counts(NamedTuple):
    """How often each example has each name rightly, in its gold labels, and in its predictions."""

    names: list[str]
    right_NK: Any
    wanted_NK: Any
    given_NK: Any

    def totals(self, weights_BN: np.ndarray) -> list[np.ndarray]:
        weights_NB = np.ascontiguousarray(weights_BN.T)
        return [(counts_NK.T @ weights_NB).T for counts_NK in self[1:]]


def classes(
    gold: Sequence[Sequence[str]],
    predicted: Sequence[Sequence[str]],
    positive: str | None = None,
    merits_N: np.ndarray | None = None,
) -> Measure:
    """An example has one class, or one for each word. `merits_N` are its chances of `positive`."""
    right = [_agreed(*pair) for pair in zip(gold, predicted, strict=True)]
    counts, wanted = _counts(right, gold, predicted), Counter(x for each in gold for x in each)
    size = len(counts.names)

    def by_class(weights_BN: np.ndarray, prior: Prior) -> Values:
        right_BK, wanted_BK, given_BK = plain = counts.totals(weights_BN)
        # Each class gets an imagined hit and a miss, which the next class is wrongly given.
        hit_BK, miss_BK = (prior(1 / max(size, 2), size) for _ in range(2))
        right_BK, wanted_BK = right_BK + hit_BK, wanted_BK + hit_BK + miss_BK
        given_BK = given_BK + hit_BK + np.roll(miss_BK, 1, -1)
        scores = _macro("macro_f1", [right_BK, wanted_BK, given_BK], plain)
        scores["mcc"] = _mcc(right_BK, wanted_BK, given_BK)
        if positive is None:
            return scores | {"f1": scores["macro_f1"], "f1" + PLAIN: scores["macro_f1" + PLAIN]}
        own_K = np.array([name == positive for name in counts.names])
        return scores | _matches([x[:, own_K].sum(-1) for x in plain], prior)

    scorers = [_accuracy(right, gold), by_class]
    label, rate = _commonest(wanted), wanted[positive or ""] / max(wanted.total(), 1)
    accuracy = wanted[label] / max(wanted.total(), 1)
    macro = _constant_f1(accuracy) / max(len(wanted), 1)
    baselines = {"accuracy": accuracy, "f1": macro, "macro_f1": macro, "mcc": 0.0}
    baseline, basis = f"always predicts {_quoted(label)}", {}
    if positive is not None:
        is_true_N = np.array([positive in each for each in gold])
        scorers += [] if merits_N is None else [_ranking(is_true_N, merits_N)]
        baselines |= {"f1": _constant_f1(rate), "precision": rate, "recall": float(rate > 0)}
        baselines |= {"roc_auc": 0.5, "average_precision": rate}
        baseline += f", or {_quoted(positive)} for that class's own scores" * (positive != label)
        basis = dict.fromkeys(_OF_POSITIVE, is_true_N.tobytes())
    return Measure(together(*scorers), baselines, baseline, basis)


def label_sets(
    gold: Sequence[Collection[str]],
    predicted: Sequence[Collection[str]],
    labels: Sequence[str] = (),
    probabilities_NC: np.ndarray | None = None,
) -> Measure:
    true, given = ([frozenset(each) for each in side] for side in (gold, predicted))
    pairs = list(zip(true, given, strict=True))
    counts = _counts([a & b for a, b in pairs], true, given)
    sizes = np.array([n for _, n in Counter(x for each in true for x in each).most_common()])
    # The best constant set for micro F1 holds the commonest few labels.
    micro = 2 * sizes.cumsum() / (sizes.sum() + len(true) * np.arange(1, len(sizes) + 1))
    baselines = {
        "f1": float(micro.max(initial=0)),
        "macro_f1": fmean([_constant_f1(size / len(true)) for size in sizes] or [0]),
        "accuracy": max(Counter(true).values()) / len(true),
        "average_precision": fmean([size / len(true) for size in sizes] or [0]),
    }
    scorer = together(_detection(counts), means({"accuracy": [a == b for a, b in pairs]}))
    if probabilities_NC is not None:
        columns = (pair for _, pair in metrics.true_and_merits(true, labels, probabilities_NC))
        scorer = together(scorer, _mean_precision(columns, len(sizes)))
    return Measure(scorer, baselines, "gives every text the same labels, the best for each score")


def entities(gold: Sequence[Iterable[Span]], predicted: Sequence[Iterable[Span]]) -> Measure:
    true, found = ([set(each) for each in side] for side in (gold, predicted))
    right = [a & b for a, b in zip(true, found, strict=True)]
    types = ([[span[0] for span in each] for each in side] for side in (right, true, found))
    names = ("f1", "precision", "recall", "macro_f1")
    scorer, basis = _detection(_counts(*types)), dict.fromkeys(names, "entities")
    return Measure(scorer, dict.fromkeys(names, 0.0), "finds no entity", basis)


def words(gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> Measure:
    """The accuracy of a tag for each word."""
    right = [_agreed(*pair) for pair in zip(gold, predicted, strict=True)]
    wanted = Counter(tag for tags in gold for tag in tags)
    accuracy = wanted[label := _commonest(wanted)] / max(wanted.total(), 1)
    baseline = f"for accuracy tags every word {_quoted(label)}"
    return Measure(_accuracy(right, gold), {"accuracy": accuracy}, baseline)


def choices(gold: Sequence[int], predicted: Sequence[int]) -> Measure:
    wanted, right = Counter(gold), np.equal(gold, predicted)
    place = _commonest(wanted)
    baselines = {"accuracy": wanted[place] / len(gold)}
    return Measure(means({"accuracy": right}), baselines, f"always picks choice {place + 1}")


def answers(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], contexts: Sequence[str], rule: str
) -> Measure:
    def scorer(texts: Sequence[str]) -> Scorer:
        exact, f1 = zip(*metrics.question_scores(gold, texts, rule), strict=True)
        return means({"exact_match": exact, "f1": f1})

    trivial = {"never answers": [""] * len(gold), "answers with the whole context": contexts}
    scores = {name: weighted(scorer(x), np.ones(len(gold))) for name, x in trivial.items()}
    best = max(scores, key=lambda name: scores[name]["f1"])
    return Measure(scorer(predicted), scores[best], best)


def correlations(gold: Sequence[float], predicted: Sequence[float]) -> Measure:
    sides = [np.asarray(side, np.float64) for side in (gold, predicted)]
    levels = [np.unique(side, return_inverse=True)[1] for side in sides]
    sides = [side - side.mean() for side in sides]
    varies = all(level_N.any() for level_N in levels)

    def ranks(level_N: np.ndarray, weights_N: np.ndarray) -> np.ndarray:
        sizes_L = np.bincount(level_N, weights_N)
        return (sizes_L.cumsum() - (sizes_L + sizes_L.sum()) / 2)[level_N]

    def both(weights_N: np.ndarray) -> tuple[float, float]:
        ranked = (ranks(level_N, weights_N) for level_N in levels)
        return _pearson(weights_N, *sides), _pearson(weights_N, *ranked)

    def score(weights_BN: np.ndarray, _: Prior) -> Values:
        if not varies:
            return {}
        pearson_B, spearman_B = np.array([both(weights_N) for weights_N in weights_BN]).T
        return {"pearson": pearson_B, "spearman": spearman_B}

    return Measure(score, {"pearson": 0.0, "spearman": 0.0}, "gives every example the same number")


def numbers(gold: Sequence[float], predicted: Sequence[float]) -> Measure:
    gold_N, alike = np.asarray(gold, np.float64), correlations(gold, predicted)
    errors_N = np.abs(gold_N - predicted)
    scorer = together(alike.scorer, means({"mse": errors_N**2, "mae": errors_N}, bounded=False))
    spreads = {"mse": float(gold_N.var()), "mae": float(np.abs(gold_N - np.median(gold_N)).mean())}
    baseline = "always predicts the labels' mean, or for mae their median"
    return Measure(scorer, alike.baselines | spreads, baseline)


def candidates(questions: Sequence[str], right: Sequence[bool], merits: Sequence[float]) -> Measure:
    """The MRR of each question's candidates. Its first candidate carries the question's score."""
    places: dict[str, list[int]] = {}
    for at, question in enumerate(questions):
        places.setdefault(question, []).append(at)
    values_N, sizes_N, chances = np.zeros(len(questions)), np.zeros(len(questions)), []
    for each in places.values():
        own = [right[at] for at in each]
        mrr = metrics.mean_reciprocal_rank([""] * len(each), own, [merits[at] for at in each])
        values_N[each[0]], sizes_N[each[0]] = mrr, 1
        chances.append(_random_mrr(sum(own), len(each), len(each)))
    scorer = means({"mrr": values_N}, sizes=sizes_N)
    return Measure(scorer, {"mrr": fmean(chances)}, "for mrr ranks at random")


def search(scores: Sequence[Mapping[str, float]], chance: Sequence[Mapping[str, float]]) -> Measure:
    """Takes each query's scores, and those of `random_search`."""
    values = {name: [each[name] for each in scores] for name in scores[0]}
    baselines = {name: fmean(each[name] for each in chance) for name in values}
    return Measure(means(values), baselines, "ranks the passages at random")


def random_search(
    grades: Mapping[Any, float], known: Collection[Any], passages: int, at: Collection[int]
) -> dict[str, float]:
    """Returns a query's expected scores if `passages` of the `known` ones are ranked at random."""
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    gains = [grade for passage, grade in grades.items() if grade > 0 and passage in known]
    passages, scores = max(passages, 1), {}
    rate, next_rate = len(gains) / passages, (len(gains) - 1) / max(passages - 1, 1)
    for k in at:
        ranks = range(1, min(k, passages) + 1)
        gain = metrics.discounted([sum(gains) / passages] * len(ranks))
        precisions = sum(rate * (1 + (rank - 1) * next_rate) / rank for rank in ranks)
        scores[f"ndcg_at_{k}"] = gain / metrics.discounted(ideal[:k])
        scores[f"recall_at_{k}"] = rate * len(ranks) / len(ideal)
        scores[f"mrr_at_{k}"] = _random_mrr(len(gains), passages, len(ranks))
        scores[f"map_at_{k}"] = precisions / min(k, len(ideal))
    return scores


def likelihood(
    nats: Sequence[float], tokens: Sequence[int], sizes: Sequence[int], unigram_loss: float
) -> Measure:
    """Takes each text's loss, its tokens and its bytes."""
    values_N3 = np.array([nats, tokens, sizes], np.float64).T

    def of_totals(nats_B: np.ndarray, tokens_B: np.ndarray, bytes_B: np.ndarray) -> Values:
        loss_B, bits_B = share(nats_B, tokens_B), share(nats_B, bytes_B) / math.log(2)
        with np.errstate(over="ignore"):
            return {"perplexity": np.exp(loss_B), "loss": loss_B, "bits_per_byte": bits_B}

    totals = np.array([unigram_loss * sum(tokens), sum(tokens), sum(sizes)])
    return Measure(
        lambda weights_BN, _: of_totals(*(weights_BN @ values_N3).T),
        {name: float(value) for name, value in of_totals(*totals).items()},
        BY_FREQUENCY,
        dict.fromkeys(("perplexity", "loss"), tuple(tokens)),
    )


def joined(*measures: Measure) -> Measure:
    """Returns the measure of all the scores of these."""
    return Measure(
        together(*(each.scorer for each in measures)),
        {name: x for each in measures for name, x in each.baselines.items()},
        ", and ".join(each.baseline for each in measures),
        {name: x for each in measures for name, x in each.basis.items()},
    )


def _agreed(gold: Sequence[str], predicted: Sequence[str]) -> list[str]:
    return [a for a, b in zip(gold, predicted, strict=True) if a == b]


def _accuracy(right: Sequence[Sequence[str]], gold: Sequence[Sequence[str]]) -> Scorer:
    return means({"accuracy": list(map(len, right))}, sizes=list(map(len, gold)))


def _counts(*sides: Sequence[Collection[str]]) -> _Counts:
    from scipy.sparse import csr_array

    names = sorted({name for side in sides for each in side for name in each})
    columns = {name: at for at, name in enumerate(names)}

    def matrix(side: Sequence[Collection[str]]) -> Any:
        found = np.array([columns[name] for each in side for name in each], np.intp)
        starts = np.cumsum([0, *map(len, side)])
        return csr_array((np.ones(len(found)), found, starts), (len(side), len(names)))

    return _Counts(names, *map(matrix, sides))


def _detection(counts: _Counts) -> Scorer:
    """Scores things that are found or missed one by one, as labels and entities are."""
    size = len(counts.names)

    def score(weights_BN: np.ndarray, prior: Prior) -> Values:
        plain = counts.totals(weights_BN)
        macro = _macro("macro_f1", _with_prior(plain, prior, 1 / max(size, 2)), plain)
        return _matches([x.sum(-1) for x in plain], prior) | macro

    return score


def _with_prior(totals: Sequence[np.ndarray], prior: Prior, mass: float) -> list[np.ndarray]:
    """Adds an imagined hit, miss and false alarm to the right, wanted and given totals, [B, K]."""
    right_BK, wanted_BK, given_BK = totals
    hit_BK, miss_BK, false_BK = (prior(mass, right_BK.shape[1]) for _ in range(3))
    return [right_BK + hit_BK, wanted_BK + hit_BK + miss_BK, given_BK + hit_BK + false_BK]


def _matches(totals: Sequence[np.ndarray], prior: Prior) -> Values:
    right, wanted, given = (x[:, 0] for x in _with_prior([x[:, None] for x in totals], prior, 0.5))
    scores = {"precision": share(right, given), "recall": share(right, wanted)}
    return {"f1": share(2 * right, wanted + given), **scores}


def _macro(name: str, totals: Sequence[np.ndarray], plain: Sequence[np.ndarray]) -> Values:
    """Each class's F1 is biased by little, but over many classes that outgrows the spread."""
    seen_BK = plain[1] + plain[2] > 0

    def mean(right_BK: np.ndarray, wanted_BK: np.ndarray, given_BK: np.ndarray) -> np.ndarray:
        return share((share(2 * right_BK, wanted_BK + given_BK) * seen_BK).sum(-1), seen_BK.sum(-1))

    return {name: mean(*totals), name + PLAIN: mean(*plain)}


def _mcc(right_BK: np.ndarray, wanted_BK: np.ndarray, given_BK: np.ndarray) -> np.ndarray:
    n_B = wanted_BK.sum(-1)
    spreads = (np.vecdot(x, x.sum(-1, keepdims=True) - x) for x in (wanted_BK, given_BK))
    return share(
        right_BK.sum(-1) * n_B - np.vecdot(wanted_BK, given_BK), np.sqrt(np.prod([*spreads], 0))
    )


def _ranking(is_true_N: np.ndarray, merits_N: np.ndarray) -> Scorer:
    cells_N, levels = metrics.ranking_cells(is_true_N, merits_N)

    def score(weights_BN: np.ndarray, prior: Prior) -> Values:
        tables = [np.bincount(cells_N, weights_N, 3 * levels) for weights_N in weights_BN]
        table_B3L = np.reshape(tables, (-1, 3, levels))
        # A true and a false example are imagined at each end of the ranking.
        table_B3L[:, [0, 2, 0, 2], [1, 0, -1, -1]] += prior(_RANKING_PRIOR, 4, shared=True)
        roc_auc_B, precision_B = metrics.ranking_areas(table_B3L)
        return {"roc_auc": roc_auc_B, "average_precision": precision_B}

    return score


def _mean_precision(columns: Iterable[tuple[np.ndarray, np.ndarray]], count: int) -> Scorer:
    """Scores the mean average precision of `count` labels. Any that have no column count as 0."""
    from scipy.sparse import csr_array, vstack

    def matrix(chosen_N: np.ndarray, level_N: np.ndarray, levels: int) -> Any:
        places = level_N[chosen_N], np.flatnonzero(chosen_N)
        return csr_array((np.ones(chosen_N.sum()), places), (levels, len(level_N)))

    true, false, ranked = [], [], 0
    for is_true_N, merits_N in columns:
        cells_N, levels = metrics.ranking_cells(is_true_N, merits_N)
        level_N = cells_N % levels
        true.append(matrix(is_true_N, level_N, levels))
        # What ranks below every true example changes no precision.
        false.append(matrix(~is_true_N & (level_N < levels - 1), level_N, levels))
        if (ranked := ranked + false[-1].nnz) > _MOST_RANKED:
            return together()
    if not true:
        return together()
    sizes_K = np.array([each.shape[0] for each in true])
    starts_K, true_LN, false_LN = sizes_K.cumsum() - sizes_K, vstack(true), vstack(false)

    def running(values_BL: np.ndarray) -> np.ndarray:
        totals_BL = values_BL.cumsum(-1)
        return totals_BL - np.repeat(totals_BL[:, starts_K] - values_BL[:, starts_K], sizes_K, -1)

    def mean(true_BL: np.ndarray, false_BL: np.ndarray, unfound_BK: Any = 0) -> np.ndarray:
        found_BL = running(true_BL)
        precisions_BL = true_BL * share(found_BL, found_BL + running(false_BL))
        sums_BK, true_BK = (np.add.reduceat(x, starts_K, -1) for x in (precisions_BL, true_BL))
        return share(sums_BK, true_BK + unfound_BK).sum(-1) / count

    def score(weights_BN: np.ndarray, prior: Prior) -> Values:
        weights_NB = np.ascontiguousarray(weights_BN.T)
        true_BL, false_BL = ((each @ weights_NB).T.copy() for each in (true_LN, false_LN))
        plain_B = mean(true_BL, false_BL)
        first_BK, above_BK, last_BK = (prior(1 / 3, len(true), shared=True) for _ in range(3))
        true_BL[:, starts_K] += first_BK
        false_BL[:, starts_K + 1] += above_BK
        # The prior gives rare labels their due spread, but its pull would add up over many.
        change_B, name = mean(true_BL, false_BL, last_BK) - plain_B, "average_precision"
        return {name: plain_B + change_B - change_B.mean(), name + PLAIN: plain_B}

    return score


def _pearson(weights_N: np.ndarray, *sides: np.ndarray) -> float:
    """The sides have means near 0, so that no digits are lost."""
    (x_N, y_N), total = sides, weights_N.sum()
    wx_N, wy_N = weights_N * x_N, weights_N * y_N
    x, y = wx_N.sum(), wy_N.sum()
    spreads = (wx_N @ x_N - x * x / total) * (wy_N @ y_N - y * y / total)
    return float(np.clip((wx_N @ y_N - x * y / total) / math.sqrt(spreads), -1, 1))


def _random_mrr(relevant: int, passages: int, k: int) -> float:
    total, none_yet = 0.0, 1.0
    for rank in range(1, k + 1):
        first_here = none_yet * min(1, relevant / (passages - rank + 1))
        total, none_yet = total + first_here / rank, none_yet - first_here
    return total


def _constant_f1(rate: float) -> float:
    """Returns the F1 of giving every example a label that this share of them has."""
    return 2 * rate / (1 + rate)


def _commonest(counts: Counter[Any]) -> Any:
    return max(sorted(counts), key=counts.__getitem__, default="")


def _quoted(label: str) -> str:
    return json.dumps(label, ensure_ascii=False)
