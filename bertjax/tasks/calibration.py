"""Fits a classifier's temperatures, shifts and thresholds to a dev set."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from bertjax.config import TaskSpec
from bertjax.metrics import short_decimal
from bertjax.tasks.decisions import Goal, calibrated, read_goals, with_thresholds
from bertjax.tasks.labelled import Scored, Setting
from bertjax.tasks.long_texts import pooled_outputs

FITTED = ("temperatures", "shifts", "thresholds")
"""The fields of a spec that belong to one step's weights."""
_TEMPERATURES = (0.1, 10.0)
_SPREADS = np.array([0.5, 1.0])
"""Of the normal priors on the temperature's logarithm, and on the share of the weights' shift."""
_MOST_LOGITS = 2**21
"""Two numbers need no more than this, however many classes and examples there are."""


def fit_classes(setting: Setting, dev: Sequence[Scored]) -> dict[str, Any]:
    """Returns the fitted fields of a classify task's spec."""
    spec, ids = setting.spec, setting.label_ids
    if spec.calibrates:
        known = [each for each in dev if each.item.label in ids]
        most = max(1, _MOST_LOGITS // len(ids))
        known = [known[at] for at in np.random.default_rng(0).permutation(len(known))[:most]]
        gold_N = np.array([ids[each.item.label] for each in known], int)
        temperature, shifts_C = fit_temperature(_logits(setting, known), gold_N, _log_weights(spec))
        temperatures = np.array([temperature])
        spec = _calibrated(spec, temperatures, shifts_C, softmax(-shifts_C / temperature))
    for label, goal in read_goals(spec.goals, spec).items():
        probabilities_N = softmax(calibrated(spec, _logits(setting, dev)), -1)[:, ids[label]]
        present_N = np.array([each.item.label == label for each in dev])
        spec = with_thresholds(spec, {label: fit_threshold(probabilities_N, present_N, goal)})
    return _fitted(spec)


def fit_labels(setting: Setting, dev: Sequence[Scored]) -> dict[str, Any]:
    """Returns the fitted fields of a multilabel spec. Each label is a task of two classes."""
    spec, ids = setting.spec, setting.label_ids
    if not (spec.calibrates or spec.goals):
        return {}
    logits_CN, present_CN = _logits(setting, dev).T, np.zeros((len(ids), len(dev)), np.int8)
    for row, each in enumerate(dev):
        present_CN[[ids[label] for label in each.item.label if label in ids], row] = 1
    if spec.calibrates:
        temperatures_C, shifts_C = np.zeros((2, len(ids)))
        for at, log_weight in enumerate(_log_weights(spec)):
            both_N2 = np.stack([np.zeros(len(dev)), logits_CN[at]], -1)
            fit = fit_temperature(both_N2, present_CN[at], np.array([0, log_weight]))
            temperatures_C[at], (_, shifts_C[at]) = fit
        spec = _calibrated(spec, temperatures_C, shifts_C, expit(-shifts_C / temperatures_C))
    if goals := read_goals(spec.goals, spec):
        logits_CN = calibrated(spec, logits_CN.T).T
        tuned = {
            label: fit_threshold(expit(logits_CN[ids[label]]), present_CN[ids[label]], goal)
            for label, goal in goals.items()
        }
        spec = with_thresholds(spec, tuned)
    return _fitted(spec)


def _calibrated(
    spec: TaskSpec, temperatures: np.ndarray, shifts_C: np.ndarray, neutral_C: np.ndarray
) -> TaskSpec:
    """`neutral_C` are the probabilities at logits of zero. As thresholds, they give the labels of
    the plain logits, so that class weights still count in a decision."""
    spec = dataclasses.replace(spec, temperatures=tuple(temperatures.tolist()))
    if not spec.class_weights:
        return spec
    thresholds = tuple(neutral_C.clip(1e-300).tolist())
    return dataclasses.replace(spec, shifts=tuple(shifts_C.tolist()), thresholds=thresholds)


def fit_temperature(
    logits_NC: np.ndarray, gold_N: np.ndarray, log_weights_C: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the temperature and the shifts that make the gold classes most likely.

    At its optimum, a weighted loss adds each weight's logarithm to its logit. A real run adds more
    or less, so the share of that is fitted too. The priors keep a small or separable set from
    giving extreme values.
    """
    from scipy.optimize import minimize

    if not len(gold_N) or not np.ptp(gold_N):
        return 1.0, log_weights_C
    # NumPy is slow to reduce over a short last axis.
    logits_CN, rows_N = np.ascontiguousarray(logits_NC.T), np.arange(len(gold_N))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        temperature, share = math.exp(values[0]), 1 + values[1]
        scaled_CN = (logits_CN - share * log_weights_C[:, None]) / temperature
        logs_CN = log_softmax(scaled_CN, 0)
        errors_CN = np.exp(logs_CN)
        errors_CN[gold_N, rows_N] -= 1
        slopes = (errors_CN * scaled_CN).sum(), errors_CN.sum(1) @ log_weights_C / temperature
        prior = np.square(values / _SPREADS).sum() / 2
        return prior - logs_CN[gold_N, rows_N].sum(), values / _SPREADS**2 - slopes

    # L-BFGS-B would wake BLAS's threads at every step, for each of thousands of labels.
    bounds = [tuple(np.log(_TEMPERATURES)), (None, None)]
    best = minimize(loss, np.zeros(2), jac=True, method="TNC", bounds=bounds, tol=1e-6).x
    return math.exp(best[0]), (1 + best[1]) * log_weights_C


def fit_threshold(probabilities_N: np.ndarray, present_N: np.ndarray, goal: Goal) -> float | None:
    """Returns the threshold for a goal, or None if the examples lack either outcome.

    A wanted precision gives the highest recall that has it, and a wanted recall the highest
    precision. A precision that no threshold has gives the highest that there is.
    """
    if goal.score is None:
        return goal.value
    if present_N.all() or not present_N.any():
        return None
    from sklearn.metrics import precision_recall_curve

    precision, recall, cuts = precision_recall_curve(present_N, probabilities_N)
    precision, recall = precision[:-1], recall[:-1]
    if goal.score == "f1":
        keys = [2 * precision * recall / np.maximum(precision + recall, 1e-300)]
    elif goal.score == "precision":
        keys = [precision, recall, np.minimum(precision, goal.value)]
    else:
        keys = [recall, precision, recall >= goal.value]
    at = np.lexsort(keys)[-1]  # The last key comes first.
    # Midway to the next probability down, so that rounding moves no example across it.
    below, above = cuts[at - 1] if at else 0.0, cuts[at]
    middle = expit(logit(np.clip([below, above], 1e-16, 1 - 1e-16)).mean()) if at else above / 2
    if not below < middle <= above:
        return float(above)
    return short_decimal(float(middle), min(middle - below, above - middle))


def _logits(setting: Setting, dev: Sequence[Scored]) -> np.ndarray:
    logits_NC = np.empty((len(dev), len(setting.spec.labels)))
    for row, each in enumerate(dev):
        logits_NC[row] = pooled_outputs(setting, each.outputs)
    return logits_NC


def _log_weights(spec: TaskSpec) -> np.ndarray:
    """A class with a weight of 0 was never learned, and no shift can undo that."""
    return np.log([weight or 1.0 for weight in spec.class_weights or [1.0] * len(spec.labels)])


def _fitted(spec: TaskSpec) -> dict[str, Any]:
    return {name: values for name in FITTED if (values := getattr(spec, name))}
