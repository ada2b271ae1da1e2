"""A causal model on the user's texts, or on prompts and their completions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jax import Array

from bertjax.batching.examples import Marked, windows
from bertjax.labelled.items import Item
from bertjax.tasks.labelled import Encoded, Example, Prediction, Setting
from bertjax.tasks.task import Forward


@dataclass(frozen=True)
class LanguageModel:
    """A text stands between two end-of-text tokens. A prompt stands bare, as `generate` reads it,
    and is not scored. The closing token is, so that a model learns to stop."""

    setting: Setting

    head: ClassVar[None] = None
    metric: ClassVar[str] = "perplexity"

    @property
    def fields(self) -> dict[str, Any]:
        return {"logprob": float, "tokens": int}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        setting, separator = self.setting, self.setting.tokenizer.separator
        encodings = setting.tokenize(text for item in items for text in item.texts)
        end = [] if separator is None else [separator]

        def encode(item: Item) -> Encoded:
            *prompts, text = (encodings[text].ids for text in item.texts)
            given = (prompts[0] if prompts else []) or end
            stream = np.array(given + text + end, np.int32)
            sequences = self._windows(stream, len(given), setting.stride(setting.spec.length))
            windowed = len(stream) - 1 > setting.spec.length
            return Encoded(sequences, windowed=windowed, detail=(stream, len(given)))

        return [encode(item) for item in items]

    def _windows(self, stream: np.ndarray, given: int, stride: int) -> list[Marked]:
        """Each token after the `given` ones is a target in one window."""
        spans = windows(len(stream) - 1, self.setting.spec.length, stride, "left")
        marks = [np.arange(max(first, given - 1), last) for _, _, first, last in spans]
        return [
            Marked(stream[start:end], at - start, stream[at + 1])
            for (start, end, _, _), at in zip(spans, marks, strict=True)
            if len(at)
        ]

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        if len(item.texts) == 2 or self.setting.spec.stride:
            return [[one] for one in encoded.sequences]
        # Overlap gives a score more context, but would double the cost of an epoch.
        stream, given = encoded.detail
        return [[one] for one in self._windows(stream, given, self.setting.spec.length)]

    def losses(self, scores: Array, forward: Forward) -> Array:
        # The fused loss makes its own logits, and the compiler drops the unread `scores`.
        return forward.cross_entropy(forward.read("marks"), forward.batch.tables["marks"]["label"])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        logprobs = np.concatenate([np.zeros(0), *outputs])
        return {"logprob": float(logprobs.sum()), "tokens": len(logprobs)}

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        tokens, length = sum(p["tokens"] for p in predictions), self.setting.spec.length
        nats = -sum(p["logprob"] for p in predictions) / max(tokens, 1)
        return {
            "perplexity": math.exp(nats) if nats < 700 else math.inf,
            "loss": nats,
            "tokens": tokens,
            "length": length,
            "stride": min(length, self.setting.stride(length)),
        }
