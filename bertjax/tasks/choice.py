"""Multiple choice: a sequence and a score for each choice, and a softmax over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Item
from bertjax.metrics import class_scores
from bertjax.tasks.classify import same_example
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import Encoded, Example, Head, Prediction, Setting, cut_pair
from bertjax.tasks.task import Forward


@dataclass(frozen=True)
class Choice:
    setting: Setting

    head: ClassVar[Head] = Head("choice", 1, pooled=True)
    metric: ClassVar[str] = "accuracy"

    @property
    def fields(self) -> dict[str, Any]:
        return {"label": int, "choice": str, "probability": float, "probabilities": list}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        setting, room = self.setting, self.setting.room(2)
        texts = [self._texts(item) for item in items]
        encodings = setting.tokenize(text for each in texts for text in each)

        def encode(each: tuple[str, ...]) -> Encoded:
            context, question, *choices = (encodings[text].ids for text in each)
            # GPT's delimiter follows the question, and BERT's [SEP] comes before it.
            moved = len(question) if setting.spec.markers else 0
            pairs = [cut_pair(context, question + choice, room) for choice in choices]
            sequences = [setting.frame.join(a + b[:moved], b[moved:]) for a, b in pairs]
            return Encoded(sequences, len(context) + len(question) + max(map(len, choices)) > room)

        return [encode(each) for each in texts]

    def _texts(self, item: Item) -> tuple[str, ...]:
        """Returns the context, the question and the choices, with a space where two are joined."""
        context, question = item.texts[0], "".join(item.texts[1:])
        if not question:
            return context, "", *item.choices
        if self.setting.spec.markers:
            return context, f" {question}", *item.choices
        return context, question, *(f" {choice}" for choice in item.choices)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        right = np.eye(len(item.choices))[item.label, :, None]
        pairs = zip(encoded.sequences, right, strict=True)
        return [[one._replace(labels=is_right, weights=is_right) for one, is_right in pairs]]

    def losses(self, scores: Array, forward: Forward) -> Array:
        rivals_STST = jnp.where(same_example(forward), scores[..., 0], -jnp.inf)
        return jax.nn.logsumexp(rivals_STST, (2, 3)) - scores[..., 0]

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        probabilities = softmax(np.concatenate(outputs, dtype=np.float64)[:, 0])
        best = int(probabilities.argmax())
        return {
            "label": best,
            "choice": item.choices[best],
            "probability": float(probabilities[best]),
            "probabilities": probabilities.tolist(),
        }

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        gold, predicted = (
            [str(item.label) for item in items],
            [str(p["label"]) for p in predictions],
        )
        places = [str(place) for place in range(max(len(item.choices) for item in items))]
        scores = class_scores(gold, predicted, places)
        label = f"choice {int(scores['majority']['label']) + 1} of {len(places)}"
        return {"accuracy": scores["accuracy"], "majority": scores["majority"] | {"label": label}}


def _at_chance(report: Values, *_: object) -> str | None:
    majority = report["majority"]
    if report["accuracy"] <= majority["accuracy"] < 1:
        return f"it does no better than always picking {majority['label']}"
    return None


CHOICE = TaskKind(
    schema=schemas.CHOICE,
    summary="multiple choice",
    task=Choice,
    hf_task="MultipleChoice",
    show="{label}: {choice}  {probability:.1%}".format_map,
    recipe=Recipe(epochs=3, batch_size=16, learning_rate=2e-5, length=128),
    inputs=InputForm(
        ("text", "question", "choices"),
        texts=0,
        usage='a text and its choices: --text and --choices, or {"text": ..., "choices": [...]}',
    ),
    learned_nothing=_at_chance,
)
