"""Scores for one class, or for a set of labels, for each example."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

logger = logging.getLogger(__name__)


def class_scores(
    gold: Sequence[str],
    predicted: Sequence[str],
    labels: Sequence[str],
    positive: str | None = None,
) -> dict[str, Any]:
    """`f1` is that of `positive` if there is one, and else the macro average."""
    pairs = Counter(zip(gold, predicted, strict=True))
    wanted, given = Counter(gold), Counter(predicted)
    names = _all_names(labels, wanted, given)
    right = Counter({name: pairs[name, name] for name in names})
    per_class = scores_by_class(names, right, wanted, given)
    macro = macro_f1(per_class, wanted + given)
    return {
        "accuracy": share(right.total(), len(gold)),
        "f1": macro if positive is None else per_class.get(positive, {"f1": 0.0})["f1"],
        "macro_f1": macro,
        "mcc": _mcc(pairs),
        "majority": majority(gold),
        "per_class": per_class,
        "confusion": {"labels": names, "counts": [[pairs[a, b] for b in names] for a in names]},
    }


def multilabel_scores(
    gold: Sequence[Collection[str]], predicted: Sequence[Collection[str]], labels: Sequence[str]
) -> dict[str, Any]:
    """`f1` is the micro average, and `accuracy` the share of sets that are wholly right."""
    pairs = [(set(a), set(b)) for a, b in zip(gold, predicted, strict=True)]
    wanted = Counter(name for a, _ in pairs for name in a)
    given = Counter(name for _, b in pairs for name in b)
    right = Counter(name for a, b in pairs for name in a & b)
    per_class = scores_by_class(_all_names(labels, wanted, given), right, wanted, given)
    baseline = majority([tuple(sorted(a)) for a, _ in pairs])
    return {
        "f1": match_scores(right.total(), wanted.total(), given.total())["f1"],
        "macro_f1": macro_f1(per_class, wanted + given),
        "accuracy": share(sum(a == b for a, b in pairs), len(pairs)),
        "majority": {**baseline, "label": list(baseline["label"])},
        "per_class": per_class,
    }


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def match_scores(right: int, wanted: int, given: int) -> dict[str, float]:
    return {
        "precision": share(right, given),
        "recall": share(right, wanted),
        "f1": share(2 * right, wanted + given),
    }


def scores_by_class(
    names: Iterable[str], right: Counter[str], wanted: Counter[str], given: Counter[str]
) -> dict[str, dict[str, float]]:
    return {
        name: {**match_scores(right[name], wanted[name], given[name]), "support": wanted[name]}
        for name in names
    }


def macro_f1(per_class: Mapping[str, Mapping[str, float]], seen: Collection[str]) -> float:
    """A class that is neither wanted nor predicted has no F1, and is left out."""
    return fmean(per_class[name]["f1"] for name in seen) if seen else 0.0


def majority(gold: Sequence[Any]) -> dict[str, Any]:
    """What always giving the commonest label would score. A tie goes to the first by name."""
    counts = Counter(gold)
    label = max(sorted(counts), key=counts.__getitem__, default="")
    return {"label": label, "accuracy": share(counts[label], len(gold))}


def _all_names(labels: Sequence[str], *seen: Iterable[str]) -> list[str]:
    return [*labels, *sorted(set().union(*seen) - set(labels))]


def _mcc(pairs: Counter[tuple[str, str]]) -> float:
    if len({a for a, _ in pairs}) < 2 or len({b for _, b in pairs}) < 2:
        logger.warning("MCC is given as 0: the labels or the predictions are all of one class.")
        return 0.0
    from sklearn.metrics import matthews_corrcoef

    cells, counts = zip(*sorted(pairs.items()), strict=True)
    return float(matthews_corrcoef(*zip(*cells, strict=True), sample_weight=counts))
