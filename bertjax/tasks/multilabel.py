"""A text or a pair to any number of labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import expit

from bertjax.datasets.items import Item
from bertjax.metrics.classes import multilabel_scores
from bertjax.tasks import whole_texts
from bertjax.tasks.labelled import Encoded, Example, Head, Prediction, Setting
from bertjax.tasks.task import Forward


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
        return whole_texts.encode_texts(self.setting, items)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        present = [label in item.label for label in self.setting.spec.labels]
        return whole_texts.one_example(encoded, np.array([present]))

    def losses(self, scores: Array, forward: Forward) -> Array:
        scores_STC = whole_texts.over_orders(self.setting, scores, forward)
        present_STC = forward.batch.tables["marks"]["label"]
        # A label's weight applies where it is present, or it would only scale that label's rate.
        weights_STC = jnp.where(present_STC, jnp.array(self.setting.spec.class_weights or 1.0), 1.0)
        return (weights_STC * optax.sigmoid_binary_cross_entropy(scores_STC, present_STC)).mean(-1)

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        values = expit(whole_texts.summed(outputs)).tolist()
        probabilities = dict(zip(self.setting.spec.labels, values, strict=True))
        labels = [label for label, value in probabilities.items() if value > 0.5]
        return {"labels": labels, "probabilities": probabilities}

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        gold, predicted = [item.label for item in items], [tuple(p["labels"]) for p in predictions]
        return multilabel_scores(gold, predicted, self.setting.spec.labels)
