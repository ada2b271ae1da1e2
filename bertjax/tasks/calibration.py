"""Fits a classifier's temperatures, shifts and thresholds to a dev set."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from bertjax.config import TaskSpec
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
    spec, ids = _unfitted(setting.spec), setting.label_ids
    if spec.calibrates:
        known = [each for each in dev if each.item.label in ids]
        most = max(1, _MOST_LOGITS // len(ids))
        known = [known[at] for at in np.random.default_rng(0).permutation(len(known))[:most]]
        gold_N = np.array([ids[each.item.label] for each in known], int)
        temperature, shifts_C = fit_temperature(_logits(setting, known), gold_N, _log_weights(spec))
        spec = dataclasses.replace(spec, temperatures=(temperature,))
        if spec.class_weights:
            # These thresholds give the labels of the plain logits, so the weights still count.
            thresholds_C = softmax(-shifts_C / temperature).clip(np.finfo(float).tiny)
            spec = dataclasses.replace(
                spec, shifts=tuple(shifts_C.tolist()), thresholds=tuple(thresholds_C.tolist())
            )
    for label, goal in read_goals(spec.goals, spec).items():
        probabilities_N = softmax(calibrated(spec, _logits(setting, dev)), -1)[:, ids[label]]
        present_N = np.array([each.item.label == label for each in dev])
        if (threshold := fit_threshold(probabilities_N, present_N, goal)) is not None:
            spec = with_thresholds(spec, {label: threshold})
    return _fitted(spec)


def fit_labels(setting: Setting, dev: Sequence[Scored]) -> dict[str, Any]:
    """Returns the fitted fields of a multilabel spec. Each label is a task of two classes."""
    spec = _unfitted(setting.spec)
    goals = read_goals(spec.goals, spec)
    if not (spec.calibrates or goals):
        return {}
    logits_NC, rows = _logits(setting, dev), {label: list[int]() for label in spec.labels}
    for row, each in enumerate(dev):
        for label in each.item.label:
            rows.get(label, []).append(row)
    fits = []
    for label, logits_N, log_weight in zip(
        spec.labels, logits_NC.T, _log_weights(spec), strict=True
    ):
        present_N = np.zeros(len(dev), int)
        present_N[rows[label]] = 1
        temperature, shift = 1.0, 0.0
        if spec.calibrates:
            both_N2 = np.stack([np.zeros(len(dev)), logits_N], -1)
            temperature, (_, shift) = fit_temperature(both_N2, present_N, np.array([0, log_weight]))
        probabilities_N = expit((logits_N - shift) / temperature)
        tuned = fit_threshold(probabilities_N, present_N, goals[label]) if label in goals else None
        fits.append((temperature, shift, expit(-shift / temperature) if tuned is None else tuned))
    used = spec.calibrates, spec.calibrates and spec.class_weights, goals or spec.class_weights
    columns = zip(FITTED, np.transpose(fits).tolist(), used, strict=True)
    return {name: tuple(values) for name, values, is_used in columns if is_used}


def fit_temperature(
    logits_NC: np.ndarray, gold_N: np.ndarray, log_weights_C: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the temperature and the shifts that make the gold classes most likely.

    At its optimum, a weighted loss adds each weight's logarithm to its logit. A real run adds more
    or less, so the share of that is fitted too. The priors keep a small or separable set from
    giving extreme values.
    """
    from scipy.optimize import minimize

    if len(np.unique(gold_N)) < 2:
        return 1.0, log_weights_C
    rows_N = np.arange(len(gold_N))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        temperature, share = math.exp(values[0]), 1 + values[1]
        scaled_NC = (logits_NC - share * log_weights_C) / temperature
        logs_NC = log_softmax(scaled_NC, -1)
        errors_NC = np.exp(logs_NC)
        errors_NC[rows_N, gold_N] -= 1
        slopes = (errors_NC * scaled_NC).sum(), errors_NC.sum(0) @ log_weights_C / temperature
        prior = np.square(values / _SPREADS).sum() / 2
        return prior - logs_NC[rows_N, gold_N].sum(), values / _SPREADS**2 - slopes

    bounds = [tuple(np.log(_TEMPERATURES)), (None, None)]
    best = minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B", bounds=bounds).x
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
    return float(middle if below < middle <= above else above)


def _logits(setting: Setting, dev: Sequence[Scored]) -> np.ndarray:
    logits_NC = np.empty((len(dev), len(setting.spec.labels)))
    for row, each in enumerate(dev):
        logits_NC[row] = pooled_outputs(setting, each.outputs)
    return logits_NC


def _log_weights(spec: TaskSpec) -> np.ndarray:
    """A class with a weight of 0 was never learned, and no shift can undo that."""
    return np.log([weight or 1.0 for weight in spec.class_weights or [1.0] * len(spec.labels)])


def _unfitted(spec: TaskSpec) -> TaskSpec:
    return dataclasses.replace(spec, temperatures=(), shifts=(), thresholds=())


def _fitted(spec: TaskSpec) -> dict[str, Any]:
    return {name: values for name in FITTED if (values := getattr(spec, name))}
