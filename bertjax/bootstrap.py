"""95% intervals of scores, and of differences between models, by the Bayesian bootstrap.

A resample gives each example, or each group, a random weight. Unlike drawing with replacement, that
never loses a rare class, and a block of resamples is one product of matrices. docs/scores.md has
the method and its coverage.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
FEWEST_UNITS = 5
"""With fewer examples or groups than this, there is no interval."""
FEW = 10
"""Over more classes than this, most of which have fewer examples, macro F1 has no interval."""
PLAIN = " without the prior"
"""After a score's name, this names its values without the prior, from which its bias is found."""

_SEED = 0
_TAIL = 0.025
_OWN_BIAS = {"average_precision": 1.75}
"""A score's bias for each unit of its resamples' bias, where simulation shows that it is not 1."""
_RANKING_SCORES = ("roc_auc", "average_precision")
"""The scores whose imagined examples are shared."""
_WEIGHTS_TOGETHER, _RESAMPLES_TOGETHER = 2**20, 250


class Prior(Protocol):
    def __call__(self, mass: float, count: int, /, shared: bool = False) -> np.ndarray:
        """Returns the weights of K imagined examples, [B, K], whose mean is `mass`. Two models
        that are compared get the same `shared` ones."""


Values = dict[str, np.ndarray]
Scorer = Callable[[np.ndarray, Prior], Values]
"""Takes B sets of weights for N examples, [B, N], and a prior. Returns each score, [B]."""
Groups = Sequence[Hashable]
"""Each example's group. An example whose group is "" is a group of its own."""


def mean_interval(
    values: ArrayLike, groups: Groups | None = None, bounded: bool = True
) -> list[float] | None:
    """Returns the ends of the 95% interval of the mean of a score for each example, or None for too
    few examples. `bounded` says that the score runs from 0 to 1, as exact match and ROUGE do."""
    values_N = np.asarray(values, np.float64)
    scorer = means({"mean": values_N}, bounded)
    return intervals(scorer, [""] * len(values_N) if groups is None else groups).get("mean")


def means(
    values: Mapping[str, ArrayLike], bounded: bool = True, sizes: ArrayLike | None = None
) -> Scorer:
    """Returns the scorer of the means of some values. With `sizes`, a value is the sum over that
    many parts of an example, such as its words, and the mean is over the parts."""
    values_NK = np.array(list(values.values()), np.float64).T
    sizes_N = np.ones(len(values_NK)) if sizes is None else np.asarray(sizes, np.float64)

    def score(weights_BN: np.ndarray, prior: Prior) -> Values:
        # Half an example at each end gives a proportion its Jeffreys interval.
        best_B, worst_B = prior(0.5 * bounded, 2).T
        totals_KB = (weights_BN @ values_NK).T + best_B
        means_KB = share(totals_KB, weights_BN @ sizes_N + best_B + worst_B)
        return dict(zip(values, means_KB, strict=True))

    return score


def together(*scorers: Scorer) -> Scorer:
    """Returns a scorer that gives the scores of all of these."""
    return lambda *given: {name: x for scorer in scorers for name, x in scorer(*given).items()}


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divides, with 0 where the whole is 0."""
    return np.divide(part, whole, np.zeros(np.broadcast(part, whole).shape), where=whole != 0)


def weighted(scorer: Scorer, weights_N: np.ndarray) -> dict[str, float]:
    """Returns the scores under one set of weights, with no prior. Ones give the usual scores."""
    scores = scorer(weights_N[None], lambda _, count, shared=False: np.zeros((1, count)))
    return {name: float(x[0]) for name, x in scores.items() if not name.endswith(PLAIN)}


def intervals(scorer: Scorer, groups: Groups) -> dict[str, list[float]]:
    """Returns the ends of each score's interval. The same examples always get the same ones."""
    if (units := _units(groups)).size < FEWEST_UNITS:
        return {}
    scores, draws = _draws(scorer, units, 1)
    return _ends(scores, draws, units)


def differences(
    first: Scorer, second: Scorer, groups: Groups
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Returns the second model's scores less the first's on the same examples, and the intervals.

    Both get the same weights. Three wins and no loss must not pass for a certain gain, so each has
    its own imagined hits and misses. An imagined example at one end of only one model's ranking
    would drown their real differences, so a ranking score gets at least Student's interval instead.
    """
    units = _units(groups)
    (before, draws_before), (after, draws_after) = _draws(first, units, 1), _draws(second, units, 2)
    gains = {name: after[name] - before[name] for name in before if name in after}
    with np.errstate(invalid="ignore"):
        draws = {name: draws_after[name] - draws_before[name] for name in gains}
    return gains, _ends(gains, draws, units, _RANKING_SCORES) if units.size >= FEWEST_UNITS else {}


def has_tiny_classes(per_class: Mapping[str, Mapping[str, Any]]) -> bool:
    sizes = sorted(each["support"] for each in per_class.values())
    return len(sizes) > FEW and sizes[len(sizes) // 2] < FEW


def described(groups: Groups, noun: str = "examples") -> dict[str, Any]:
    """Returns what a report says of its intervals: how many units were resampled, and of what."""
    count = _units(groups).size
    return {"n": count, "unit": noun if count == len(groups) else "groups"}


class _Units(NamedTuple):
    """What is resampled: the groups, and the examples that have none."""

    index_N: np.ndarray
    size: int


def _units(groups: Groups) -> _Units:
    known: dict[Hashable, int] = {}
    keys = ((None, at) if group == "" else group for at, group in enumerate(groups))
    index_N = np.array([known.setdefault(key, len(known)) for key in keys], np.intp)
    return _Units(index_N, len(known))


def _draws(scorer: Scorer, units: _Units, prior_seed: int) -> tuple[dict[str, float], Values]:
    """Returns the scores, and their values in each resample."""
    size = len(units.index_N)
    random, own, common = (np.random.default_rng([_SEED, seed]) for seed in (0, prior_seed, 3))
    step, blocks = max(1, min(_WEIGHTS_TOGETHER // size, _RESAMPLES_TOGETHER)), defaultdict(list)

    def block(rows: int) -> Values:
        def prior(mass: float, count: int, shared: bool = False) -> np.ndarray:
            return (common if shared else own).standard_gamma(mass, (rows, count))

        weights_BU = random.standard_exponential((rows, units.size))
        weights_BN = weights_BU if units.size == size else weights_BU[:, units.index_N]
        return scorer(weights_BN, prior)

    for start in range(0, RESAMPLES, step):
        for name, values_B in block(min(step, RESAMPLES - start)).items():
            blocks[name].append(values_B)
    scores = weighted(scorer, np.ones(size))
    draws = {name: np.concatenate(blocks[name]) for name in scores}
    for name in (name for name in scores if name + PLAIN in blocks):
        # The resamples are off the score by this much, and the score is off the truth as well.
        bias = np.concatenate(blocks[name + PLAIN]).mean() - scores[name]
        draws[name] = np.clip(draws[name] - bias - _OWN_BIAS.get(name, 1) * bias, 0, 1)
    return scores, draws


def _ends(
    scores: Mapping[str, float], draws: Values, units: _Units, two_sided: Collection[str] = ()
) -> dict[str, list[float]]:
    """A `two_sided` score's interval reaches at least t standard deviations to either side."""
    from scipy.special import ndtr, stdtrit

    # Few units, or a few large groups, understate the spread. Student's t widens it again.
    sizes_U = np.bincount(units.index_N).astype(np.float64)
    count = max(sizes_U.sum() ** 2 / np.square(sizes_U).sum(), 2.0)
    deviations = -stdtrit(count - 1, _TAIL) * math.sqrt((count + 1) / (count - 1))
    tail, ends = ndtr(-deviations), {}
    for name, score in scores.items():
        if np.isfinite(draws[name]).all():
            low, high = np.quantile(draws[name], [tail, 1 - tail], method="median_unbiased")
            if name in two_sided:
                reach = deviations * draws[name].std()
                low, high = np.clip([min(low, score - reach), max(high, score + reach)], -1, 1)
            ends[name] = [min(float(low), score), max(float(high), score)]
    return ends
