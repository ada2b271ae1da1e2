"""Causal language modelling on the user's texts, or on prompts and their completions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jax import Array

from bertjax.batching.examples import windows
from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Item
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import Encoded, Example, Setting
from bertjax.tasks.task import Forward
from bertjax.tokenizer.frame import Marked


@dataclass(frozen=True)
class LanguageModel:
    """A text is put between two end-of-text tokens. A prompt has none before it, as in `generate`,
    and is not scored. The closing token is scored, so that the model learns to stop."""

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
        """Cuts a stream into windows. Each token after the first `given` is a target once."""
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

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Values:
        logprobs = np.concatenate([np.zeros(0), *outputs])
        return {"logprob": float(logprobs.sum()), "tokens": len(logprobs)}

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        tokens, length = sum(p["tokens"] for p in predictions), self.setting.spec.length
        nats = -sum(p["logprob"] for p in predictions) / max(tokens, 1)
        return {
            "perplexity": math.exp(nats) if nats < 700 else math.inf,
            "loss": nats,
            "tokens": tokens,
            "length": length,
            "stride": min(length, self.setting.stride(length)),
        }


_WINDOWS = "for each of {tokens:,} tokens, in windows of {length} that start {stride} apart"

LM = TaskKind(
    schema=schemas.LM,
    summary="causal language modelling",
    task=LanguageModel,
    hf_task="CausalLM",
    show="{logprob:.4f}".format_map,
    recipe=Recipe(epochs=3, batch_size=8, learning_rate=5e-5, length=512),
    inputs=InputForm(texts=0),
    settings=("stride",),
    has_head=False,
    has_head_dropout=False,
    notes=lambda report: [_WINDOWS.format_map(report)],
)
