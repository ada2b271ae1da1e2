"""A text or a pair to a number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jax import Array

from bertjax.datasets.items import Item
from bertjax.metrics.numbers import number_scores
from bertjax.tasks import whole_texts
from bertjax.tasks.labelled import Encoded, Example, Head, Prediction, Setting
from bertjax.tasks.task import Forward


@dataclass(frozen=True)
class Regress:
    setting: Setting

    head: ClassVar[Head] = Head("classifier", 1, pooled=True)
    metric: ClassVar[str] = "pearson"

    @property
    def fields(self) -> dict[str, Any]:
        return {"label": float}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        return whole_texts.encode_texts(self.setting, items)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        spec = self.setting.spec
        return whole_texts.one_example(encoded, np.array([(item.label - spec.shift) / spec.scale]))

    def losses(self, scores: Array, forward: Forward) -> Array:
        value_ST = whole_texts.over_orders(self.setting, scores, forward)[..., 0]
        return (value_ST - forward.batch.tables["marks"]["label"]) ** 2

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        spec = self.setting.spec
        return {"label": spec.shift + spec.scale * float(whole_texts.summed(outputs)[0])}

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        return number_scores([item.label for item in items], [p["label"] for p in predictions])
