"""Tasks that give one result for a whole text or pair: a class, several labels, or a number."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import expit, softmax

from bertjax.config import TaskSpec
from bertjax.errors import UserError, some_of
from bertjax.kernels.cross_entropy import cross_entropy
from bertjax.labelled import schemas
from bertjax.labelled.items import Dataset, Item
from bertjax.metrics import (
    class_scores,
    mean_reciprocal_rank,
    multilabel_scores,
    number_scores,
    probabilities_of,
)
from bertjax.tasks import calibration, decisions
from bertjax.tasks.kind import TaskKind, Values
from bertjax.tasks.labelled import Encoded, Example, Head, Prediction, Scored, Setting
from bertjax.tasks.long_texts import encode_texts, one_example, pooled_outputs, pooled_scores
from bertjax.tasks.task import Forward

_NEGLIGIBLE = 0.1
"""A correlation, or a share of the labels' spread, under which a model has learned nothing."""
_DEVIATIONS = 2.5
"""The standard errors by which the best of a run's checkpoints may beat chance through luck."""
_CLEAR = 0.4
"""A correlation that counts as learning even on too few examples to prove it."""


@dataclass(frozen=True)
class Classify:
    """Picks one class, by a softmax over the pooled state."""

    setting: Setting

    metric: ClassVar[str] = "accuracy"

    @property
    def head(self) -> Head:
        return Head("classifier", len(self.setting.spec.labels), pooled=True)

    @property
    def fields(self) -> dict[str, Any]:
        return {"label": str, "probability": float, "probabilities": self.setting.spec.labels}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        return encode_texts(self.setting, items)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        labels = np.array([self.setting.label_ids[item.label]])
        return one_example(encoded, labels, self.setting.weights(labels)[0])

    def losses(self, scores: Array, forward: Forward) -> Array:
        scores_STC = pooled_scores(self.setting, scores, forward)
        return cross_entropy(scores_STC, forward.batch.tables["marks"]["label"])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        spec = self.setting.spec
        values = softmax(decisions.calibrated(spec, pooled_outputs(self.setting, outputs)))
        probabilities = dict(zip(spec.labels, values.tolist(), strict=True))
        label = spec.labels[decisions.chosen_class(spec, self.setting.positive, values)]
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}

    def calibrate(self, dev: Sequence[Scored]) -> dict[str, Any]:
        return calibration.fit_classes(self.setting, dev)

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        gold, predicted = [item.label for item in items], [p["label"] for p in predictions]
        positive = self.setting.positive
        labels = self.setting.spec.labels
        scores = class_scores(gold, predicted, labels, positive, probabilities_of(predictions))
        scores |= decisions.described(self.setting.spec, positive)
        if not self.setting.ranked:
            return scores
        questions, right = [item.texts[0] for item in items], [label == positive for label in gold]
        merits = [prediction["probabilities"][positive] for prediction in predictions]
        return {"mrr": mean_reciprocal_rank(questions, right, merits), **scores}


@dataclass(frozen=True)
class Multilabel:
    """Picks any number of labels, by a sigmoid for each."""

    setting: Setting

    metric: ClassVar[str] = "f1"

    @property
    def head(self) -> Head:
        return Head("classifier", len(self.setting.spec.labels), pooled=True)

    @property
    def fields(self) -> dict[str, Any]:
        return {"labels": list, "probabilities": self.setting.spec.labels}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        return encode_texts(self.setting, items)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        present = [label in item.label for label in self.setting.spec.labels]
        return one_example(encoded, np.array([present]))

    def losses(self, scores: Array, forward: Forward) -> Array:
        scores_STC = pooled_scores(self.setting, scores, forward)
        present_STC = forward.batch.tables["marks"]["label"]
        # Only positives are weighted. Weighting both would just scale the label's learning rate.
        weights_STC = jnp.where(present_STC, jnp.array(self.setting.spec.class_weights or 1.0), 1.0)
        return (weights_STC * optax.sigmoid_binary_cross_entropy(scores_STC, present_STC)).mean(-1)

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        spec = self.setting.spec
        values = expit(decisions.calibrated(spec, pooled_outputs(self.setting, outputs)))
        probabilities = dict(zip(spec.labels, values.tolist(), strict=True))
        labels = [spec.labels[at] for at in decisions.chosen_labels(spec, values)]
        return {"labels": labels, "probabilities": probabilities}

    def calibrate(self, dev: Sequence[Scored]) -> dict[str, Any]:
        return calibration.fit_labels(self.setting, dev)

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        gold, predicted = [item.label for item in items], [tuple(p["labels"]) for p in predictions]
        spec = self.setting.spec
        scores = multilabel_scores(gold, predicted, spec.labels, probabilities_of(predictions))
        return scores | decisions.described(spec)


@dataclass(frozen=True)
class Regress:
    """Predicts a number by squared error or, with a reranker's head, a probability."""

    setting: Setting

    head: ClassVar[Head] = Head("classifier", 1, pooled=True)
    metric: ClassVar[str] = "pearson"

    @property
    def fields(self) -> dict[str, Any]:
        return {"label": float}

    @property
    def _two_sided(self) -> bool:
        """Whether a window may also pull the number down, from the mean label. A pair scores as
        its best match, as rerankers expect, and an imported head has no known mean."""
        return self.setting.spec.texts == 1

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        return encode_texts(self.setting, items)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        spec = self.setting.spec
        return one_example(encoded, np.array([(item.label - spec.shift) / spec.scale]))

    def losses(self, scores: Array, forward: Forward) -> Array:
        value_ST = pooled_scores(self.setting, scores, forward, self._two_sided)[..., 0]
        label_ST = forward.batch.tables["marks"]["label"]
        if self.setting.spec.logistic:
            return optax.sigmoid_binary_cross_entropy(value_ST, label_ST)
        return (value_ST - label_ST) ** 2

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        spec = self.setting.spec
        value = pooled_outputs(self.setting, outputs, self._two_sided)[0]
        return {"label": float(expit(value) if spec.logistic else spec.shift + spec.scale * value)}

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        return number_scores([item.label for item in items], [p["label"] for p in predictions])


def with_classes(spec: TaskSpec, train: Dataset) -> TaskSpec:
    """Gives the head an output for each class of the training set."""
    if len(train.labels) < 2:
        raise UserError(f"{train.name} has only the label {train.labels[0]}. Give at least two.")
    return replace(spec, labels=train.labels)


def _standardized(spec: TaskSpec, train: Dataset) -> TaskSpec:
    """A head that starts near zero would spend the whole run on reaching prices or years."""
    if spec.benchmark:
        return spec
    values = np.array([item.label for item in train.items])
    return replace(spec, shift=float(values.mean()), scale=float(values.std()) or 1.0)


def is_chance(correlation: float, count: float) -> bool:
    """Whether luck explains a correlation over `count` independent values."""
    return correlation < min(_CLEAR, _DEVIATIONS / math.sqrt(count))


def at_majority_class(report: Values, *_: object) -> str | None:
    """Describes classes that are no better than a constant one. Accuracy alone would also blame a
    model that gives up some of it for a rare class, and a ranker may rightly never say yes."""
    majority = report["majority"]
    if majority["accuracy"] == 1 or "mrr" in report:
        return None
    symptom = f"it does no better than always predicting {majority['label']!r}"
    if report["accuracy"] <= majority["accuracy"] and report["mcc"] < _NEGLIGIBLE:
        return symptom
    # With k even classes, a guesser's MCC has a variance of 1 / (n (k - 1)).
    sizes = np.array([each["support"] for each in report["per_class"].values()], float)
    classes = sizes.sum() ** 2 / (sizes**2).sum()
    lucky = is_chance(report["mcc"], sizes.sum() * max(1, classes - 1))
    return f"{symptom}, beyond what luck explains" if lucky else None


def ranks_above_chance(report: Values, labels: Sequence[str]) -> bool:
    """Whether these labels' probabilities put their examples first more often than luck explains,
    by Mann and Whitney's test on each one's ROC AUC."""
    n, deviations = report["n"], []
    for row in (report["per_class"][label] for label in labels):
        if (auc := row.get("roc_auc")) is not None and 0 < (size := row["support"]) < n:
            deviations.append((auc - 0.5) / math.sqrt((n + 1) / (12 * size * (n - size))))
    return sum(deviations) > _DEVIATIONS * math.sqrt(len(deviations))


def _decision_notes(report: Values) -> list[str]:
    notes = []
    if temperatures := report.get("calibration", {}).get("temperatures"):
        how = f"a temperature of {temperatures[0]:.3g}"
        how = "a temperature for each label" if temperatures[1:] else how
        undone = ", and the class weights' shift is undone" * bool(report["calibration"]["shifts"])
        notes.append(f"probabilities are calibrated with {how}{undone}")
    if thresholds := report.get("thresholds"):
        each = [f"{label} {value}" for label, value in thresholds.items()]
        rule = ", by which the probabilities are divided" * ("confusion" in report)
        notes.append(f"thresholds{rule}: {some_of(each, 12)}")
    if unreached := report.get("unreached"):
        notes.append(f"no threshold gives the wanted precision for {some_of(list(unreached), 12)}")
    return notes


def _same_labels(_: Values, items: Sequence[Item], predictions: Sequence[Values]) -> str | None:
    given = {tuple(each["labels"]) for each in predictions}
    if len({frozenset(item.label) for item in items}) == 1:
        return None
    if len(given) == 1:
        return f"it gives every text {'the same labels' if given.pop() else 'no label'}"
    n, pairs = len(items), zip(items, predictions, strict=True)
    right = sum(len({*item.label} & {*each["labels"]}) for item, each in pairs)
    gold = Counter(name for item in items for name in item.label)
    said = Counter(name for each in predictions for name in each["labels"])
    spreads = (sum(count * (n - count) for count in each.values()) for each in (gold, said))
    mcc = (n * right - sum(gold[x] * said[x] for x in gold)) / math.sqrt(math.prod(spreads))
    lucky = is_chance(mcc, n * max(1, len(gold) - 1))
    return "its labels are right no more often than luck explains" if lucky else None


def _at_mean(report: Values, items: Sequence[Item], predictions: Sequence[Values]) -> str | None:
    spread = np.std([item.label for item in items])
    if np.std([each["label"] for each in predictions]) < _NEGLIGIBLE * spread:
        return "it predicts nearly the same number for every text"
    if report["mse"] >= spread**2 > 0 and report["pearson"] < _NEGLIGIBLE:
        return "it does no better than always predicting the mean"
    if spread and is_chance(report["pearson"], len(items)):
        return "it does no better than always predicting the mean, beyond what luck explains"
    return None


CLASSIFY = TaskKind(
    schema=schemas.CLASSIFY,
    summary="one class for a text or a pair",
    task=Classify,
    hf_task="SequenceClassification",
    problem_type="single_label_classification",
    show="{label}  {probability:.1%}".format_map,
    plan=with_classes,
    settings=("both_orders", "threshold", "calibrate"),
    notes=_decision_notes,
    weighted_metric=lambda spec: "mcc" if len(spec.labels) == 2 else "macro_f1",
    unscored_key="probabilities",
    learned_nothing=at_majority_class,
)
MULTILABEL = TaskKind(
    schema=schemas.MULTILABEL,
    summary="any number of labels for a text or a pair",
    task=Multilabel,
    hf_task="SequenceClassification",
    problem_type="multi_label_classification",
    show=lambda one: "  ".join(f"{x} {one['probabilities'][x]:.1%}" for x in one["labels"]),
    plan=lambda spec, train: replace(spec, labels=train.labels),
    settings=("both_orders", "threshold", "calibrate"),
    notes=_decision_notes,
    independent_labels=True,
    weighted_metric=lambda spec: "macro_f1",
    unscored_key="probabilities",
    learned_nothing=_same_labels,
)
REGRESS = TaskKind(
    schema=schemas.REGRESS,
    summary="a number for a text or a pair",
    task=Regress,
    hf_task="SequenceClassification",
    problem_type="regression",
    show="{label:.4f}".format_map,
    plan=_standardized,
    settings=("both_orders",),
    learned_nothing=_at_mean,
)
