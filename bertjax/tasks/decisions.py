"""From a classifier's logits to its probabilities and labels, by the figures that a spec stores.

tasks/calibration.py fits those figures to a dev set.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.config import TaskSpec
from bertjax.errors import UserError, some_of, suggestion
from bertjax.labelled.items import label_key

log = logging.getLogger(__name__)

_YES = ("1", "+1", "true", "yes", "y", "positive", "pos", "label1")
_NO = ("0", "false", "no", "none", "other", "label0")
_FORMS = "Give a probability, f1, precision:0.9 or recall:0.9. For one label, put LABEL= before it."


def has_positive(spec: TaskSpec) -> bool:
    """Whether the task is to pick one of two classes."""
    return spec.kind == "classify" and len(spec.labels) == 2


def positive_by_name(labels: Sequence[str]) -> str | None:
    """Returns the one of two labels whose name, or the other's, shows that it is the positive."""
    for label, other in (labels, labels[::-1]):
        ours, theirs = label_key(label), label_key(other)
        if ours in _YES and not (theirs.isdecimal() and int(theirs)):  # 1 and 2 are only codes.
            return label
        if theirs in (*_NO, *(prefix + ours for prefix in ("not", "non", "no", "un"))):
            return label
    return None


def positive_of(spec: TaskSpec) -> str | None:
    """Returns the positive one of two classes. For a model that does not say, it goes by their
    names, or else is the second."""
    if not has_positive(spec):
        return None
    if spec.positive in spec.labels:
        return spec.positive
    return positive_by_name(spec.labels) or spec.labels[1]


def label_named(name: str, labels: Sequence[str], flag: str) -> str:
    """Returns the label that the user means, whatever its case or spacing."""
    if name in labels:
        return name
    if len(found := [label for label in labels if label_key(label) == label_key(name)]) == 1:
        return found[0]
    raise UserError(f"{flag} names {name}, but there is no such label. {suggestion(name, labels)}")


class Goal(NamedTuple):
    """What --threshold asks for one label."""

    score: str | None
    """f1, precision or recall. None if the threshold itself is given."""
    value: float
    """The least precision or recall, or the threshold."""


def read_goals(words: Sequence[float | str], spec: TaskSpec) -> dict[str, Goal]:
    """Reads --threshold. A value with no LABEL= is for every label that has none of its own."""
    if not words:
        return {}
    if spec.kind == "classify" and not has_positive(spec):
        raise UserError(
            f"--threshold needs two classes, and there are {len(spec.labels):,}. Leave it out. To "
            "find more of a class, train with --class-weights, or with --task multilabel, which "
            "has a threshold for each label."
        )
    positive, goals = positive_of(spec), dict[str | None, Goal]()
    for word in map(str, words):
        name, _, value = word.rpartition("=")
        if name in ("precision", "recall") and name not in spec.labels:
            raise UserError(f"Cannot read --threshold {word}. Give {name}:{value}.")
        label = label_named(name, spec.labels, "--threshold") if name else positive
        if positive and label != positive:
            raise UserError(
                f"--threshold names {label}, but is for the positive class, which is {positive}. "
                f"Give the threshold of {positive}, or give finetune --positive {label}."
            )
        if label in goals:
            raise UserError(f"--threshold has two values for {label or 'every label'}. Give one.")
        goals[label] = _goal(value, word)
    usual = goals.get(None)
    return {label: goal for label in spec.labels if (goal := goals.get(label, usual))}


def _goal(text: str, word: str) -> Goal:
    if text.lower() == "f1":
        return Goal("f1", 0.0)
    score, _, number = text.lower().rpartition(":")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if score not in ("", "precision", "recall") or math.isnan(value):
        raise UserError(f"Cannot read --threshold {word}. {_FORMS}")
    if not (0 < value <= 1 if score else 0 < value < 1):
        most = "at most" if score else "below"
        raise UserError(f"--threshold is {word}, but its number must be above 0 and {most} 1.")
    return Goal(score or None, value)


def with_thresholds(spec: TaskSpec, given: Mapping[str, float | None]) -> TaskSpec:
    """Returns the spec with new thresholds for some labels, or for the positive one of two. None
    leaves a label's as it is."""
    if not (changed := {label: value for label, value in given.items() if value is not None}):
        return spec
    if has_positive(spec):
        [value] = changed.values()
        thresholds = [changed.get(label, 1 - value) for label in spec.labels]
    else:
        pairs = zip(spec.labels, spec.thresholds or [0.5] * len(spec.labels), strict=True)
        thresholds = [changed.get(label, before) for label, before in pairs]
    return dataclasses.replace(spec, thresholds=tuple(thresholds))


def needs_tuning(words: Sequence[float | str], spec: TaskSpec) -> bool:
    """Whether --threshold names a score, for which only labelled examples give a threshold."""
    return bool(spec.labels) and any(goal.score for goal in read_goals(words, spec).values())


def with_given_threshold(
    spec: TaskSpec, words: Sequence[float | str], tunes: bool = False
) -> TaskSpec:
    """Returns a trained model's spec with the numbers of --threshold. A score is refused, unless
    the caller `tunes` for it."""
    if not words:
        return spec
    if not spec.labels:
        return dataclasses.replace(spec, threshold=_margin(words))
    if spec.own_task:
        raise UserError("A task of your own makes its own predictions. Leave out --threshold.")
    if needs_tuning(words, spec) and not tunes:
        raise UserError(
            "Without true labels, --threshold takes only probabilities. To tune it, give that flag "
            "to evaluate, or to the run's finetune command, which then stores it without training."
        )
    goals = read_goals(words, spec)
    return with_thresholds(spec, {label: x.value for label, x in goals.items() if not x.score})


def _margin(words: Sequence[float | str]) -> float:
    if len(words) > 1 or isinstance(words[0], str) or math.isnan(words[0]):
        raise UserError(
            "For span, --threshold takes one number: the margin above which to abstain."
        )
    return words[0]


def calibrated(spec: TaskSpec, logits: np.ndarray) -> np.ndarray:
    """Returns the logits, whose last axis is the labels, less their shifts and over their
    temperatures."""
    return (logits - np.array(spec.shifts or 0.0)) / np.array(spec.temperatures or 1.0)


def chosen_class(spec: TaskSpec, positive: str | None, probabilities: np.ndarray) -> int:
    """Returns the class with the highest ratio of its probability to its threshold."""
    if not spec.thresholds:
        return int(probabilities.argmax())
    if positive in spec.labels and len(spec.labels) == 2:
        at = spec.labels.index(positive)
        return at if probabilities[at] >= spec.thresholds[at] else 1 - at
    return int((probabilities / spec.thresholds).argmax())


def chosen_labels(spec: TaskSpec, probabilities: np.ndarray) -> np.ndarray:
    """Returns the ids of the labels that reach their own thresholds."""
    reached = probabilities >= spec.thresholds if spec.thresholds else probabilities > 0.5
    return np.flatnonzero(reached)


def described(spec: TaskSpec, positive: str | None = None) -> dict[str, Any]:
    """Returns the keys of a report that say how its predictions were made."""
    keys: dict[str, Any] = {}
    if spec.thresholds:
        by_label = dict(zip(spec.labels, spec.thresholds, strict=True))
        keys = {"threshold": by_label[positive]} if positive else {"thresholds": by_label}
    if spec.temperatures or spec.shifts:
        keys["calibration"] = {"temperatures": [*spec.temperatures], "shifts": [*spec.shifts]}
    return keys


def shortfalls(spec: TaskSpec, report: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the labels that a data set left `untuned`, and those with an `unreached` precision,
    from the report on that set."""
    found: dict[str, Any] = {}
    for label, goal in read_goals(spec.goals, spec).items():
        row = report["per_class"][label]
        if goal.score and row["support"] in (0, report["n"]):
            found.setdefault("untuned", []).append(label)
        elif goal.score == "precision" and row["precision"] < goal.value:
            reached = {"wanted": goal.value, "precision": row["precision"]}
            found.setdefault("unreached", {})[label] = reached
    return found


def warn_of_shortfalls(report: Mapping[str, Any]) -> None:
    if untuned := report.get("untuned"):
        log.warning(
            f"No threshold was tuned for {some_of(untuned, 5)}: that needs examples with the label "
            f"and without it, and {report['data']} has only one sort. Tune on more examples."
        )
    if unreached := report.get("unreached"):
        each = [f"{label} reaches {x['precision']:.3f}" for label, x in unreached.items()]
        log.warning(
            f"No threshold gives the wanted precision on {report['data']}, so the one with the "
            f"highest is used: {some_of(each, 5)}. Ask for less, or train on more examples."
        )
