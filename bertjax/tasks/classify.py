"""What the tasks that give one result for a text or a pair have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import expit, softmax

from bertjax.kernels.cross_entropy import cross_entropy
from bertjax.labelled.items import Item
from bertjax.metrics import class_scores, mean_reciprocal_rank, multilabel_scores, number_scores
from bertjax.tasks.labelled import Encoded, Example, Head, Prediction, Setting, cut_pair
from bertjax.tasks.task import Forward


def encode_texts(setting: Setting, items: Sequence[Item]) -> list[Encoded]:
    encodings = setting.tokenize(text for item in items for text in item.texts)

    def encode(item: Item) -> Encoded:
        ids = [encodings[text].ids for text in item.texts]
        room = setting.room(len(ids))
        cut = sum(map(len, ids)) > room
        if len(ids) == 1:
            return Encoded([setting.frame.join(ids[0][:room])], cut)
        first, second = cut_pair(ids[0], ids[1], room)
        orders = [(first, second), (second, first)][: 1 + setting.spec.both_orders]
        return Encoded([setting.frame.join(*order) for order in orders], cut)

    return [encode(item) for item in items]


def one_example(encoded: Encoded, labels: np.ndarray, weight: float = 1.0) -> list[Example]:
    """The orders of a pair share its weight."""
    weights = np.array([weight / len(encoded.sequences)])
    return [[one._replace(labels=labels, weights=weights) for one in encoded.sequences]]


def same_example(forward: Forward) -> Array:
    """For each mark, which marks belong to its example: [S, T, S, T]."""
    example_ST = forward.batch.tables["marks"]["example"]
    return example_ST[:, :, None, None] == example_ST


def over_orders(setting: Setting, scores_STC: Array, forward: Forward) -> Array:
    """GPT's head has no bias, so adding the two orders' scores is adding their states."""
    if not setting.spec.both_orders:
        return scores_STC
    return jnp.where(same_example(forward)[..., None], scores_STC, 0).sum((2, 3))


def summed(outputs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(outputs).sum(0, np.float64)


# MERGED: A text or a pair to one class.


@dataclass(frozen=True)
class Classify:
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
        scores_STC = over_orders(self.setting, scores, forward)
        return cross_entropy(scores_STC, forward.batch.tables["marks"]["label"])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        values = softmax(summed(outputs)).tolist()
        probabilities = dict(zip(self.setting.spec.labels, values, strict=True))
        label = max(probabilities, key=probabilities.__getitem__)
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        gold, predicted = [item.label for item in items], [p["label"] for p in predictions]
        positive = self.setting.positive
        scores = class_scores(gold, predicted, self.setting.spec.labels, positive)
        if not self.setting.ranked:
            return scores
        questions, right = [item.texts[0] for item in items], [label == positive for label in gold]
        merits = [prediction["probabilities"][positive] for prediction in predictions]
        return {"mrr": mean_reciprocal_rank(questions, right, merits), **scores}


# MERGED: A text or a pair to any number of labels.


@dataclass(frozen=True)
class Multilabel:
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
        scores_STC = over_orders(self.setting, scores, forward)
        present_STC = forward.batch.tables["marks"]["label"]
        # A label's weight applies where it is present, or it would only scale that label's rate.
        weights_STC = jnp.where(present_STC, jnp.array(self.setting.spec.class_weights or 1.0), 1.0)
        return (weights_STC * optax.sigmoid_binary_cross_entropy(scores_STC, present_STC)).mean(-1)

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        values = expit(summed(outputs)).tolist()
        probabilities = dict(zip(self.setting.spec.labels, values, strict=True))
        labels = [label for label, value in probabilities.items() if value > 0.5]
        return {"labels": labels, "probabilities": probabilities}

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        gold, predicted = [item.label for item in items], [tuple(p["labels"]) for p in predictions]
        return multilabel_scores(gold, predicted, self.setting.spec.labels)


# MERGED: A text or a pair to a number.


@dataclass(frozen=True)
class Regress:
    setting: Setting

    head: ClassVar[Head] = Head("classifier", 1, pooled=True)
    metric: ClassVar[str] = "pearson"

    @property
    def fields(self) -> dict[str, Any]:
        return {"label": float}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        return encode_texts(self.setting, items)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        spec = self.setting.spec
        return one_example(encoded, np.array([(item.label - spec.shift) / spec.scale]))

    def losses(self, scores: Array, forward: Forward) -> Array:
        value_ST = over_orders(self.setting, scores, forward)[..., 0]
        return (value_ST - forward.batch.tables["marks"]["label"]) ** 2

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        spec = self.setting.spec
        return {"label": spec.shift + spec.scale * float(summed(outputs)[0])}

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        return number_scores([item.label for item in items], [p["label"] for p in predictions])
