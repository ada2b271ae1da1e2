"""Tagging of entities, slots or parts of speech: a label for each word, read at its first token."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy.special import softmax

from bertjax.batching.examples import windows
from bertjax.kernels.cross_entropy import cross_entropy
from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Item
from bertjax.metrics import entity_spans, is_entity_scheme, tag_scores
from bertjax.tasks.classify import at_majority_class, with_classes
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import Encoded, Entity, Example, Head, Prediction, Setting
from bertjax.tasks.task import Forward
from bertjax.tokenizer.pipeline import Encoding, trimmed


class _Words(NamedTuple):
    spans: list[tuple[int, int]]
    """Each word's characters in the item's text."""
    pieces: list[list[int]]


@dataclass(frozen=True)
class Tag:
    setting: Setting

    @property
    def head(self) -> Head:
        return Head("tagger", len(self.setting.spec.labels), pooled=False)

    @property
    def metric(self) -> str:
        return "f1" if is_entity_scheme(self.setting.spec.labels) else "accuracy"

    @property
    def fields(self) -> dict[str, Any]:
        return {"entities": list, "words": list, "tags": list}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        setting = self.setting
        texts = setting.tokenize(item.texts[0] for item in items if item.words is None)
        spans = [_word_spans(item, texts.get(item.texts[0])) for item in items]
        words = [
            [item.texts[0][a:b] for a, b in each] for item, each in zip(items, spans, strict=True)
        ]
        around = [self._around(item) for item in items]
        # Every word is tokenized as if after a space, even the first.
        every = itertools.chain(*words, *(side for sides in around for side in sides))
        known = setting.tokenize(f" {word}" for word in dict.fromkeys(every))

        def pieces(some: Sequence[str]) -> list[list[int]]:
            return [known[f" {word}"].ids or [setting.frame.filler] for word in some]

        return [
            self._encode(_Words(its_spans, pieces(its_words)), *map(pieces, sides))
            for its_spans, its_words, sides in zip(spans, words, around, strict=True)
        ]

    def _around(self, item: Item) -> tuple[Sequence[str], Sequence[str]]:
        """Returns the document's words before and after a sentence: at least as many as fit."""
        if not self.setting.spec.document_context or item.words is None:
            return (), ()
        room, end = self.setting.room(1), item.offset + len(item.words)
        return item.document[max(0, item.offset - room) : item.offset], item.document[end:][:room]

    def _encode(self, words: _Words, before: list[list[int]], after: list[list[int]]) -> Encoded:
        setting, room = self.setting, self.setting.room(1)
        ids, left, right = (list(itertools.chain(*part)) for part in (words.pieces, before, after))
        firsts = np.cumsum([0, *map(len, words.pieces)])[:-1]
        # The context is shared evenly, unless one side runs out or cannot be seen.
        spare, direction = max(0, room - len(ids)), setting.model.direction
        left, right = [] if direction == "right" else left, [] if direction == "left" else right
        kept = min(len(left), max(spare // 2, spare - len(right)))
        left, right = left[len(left) - kept :], right[: spare - kept]
        sequences = []
        for start, end, first, last in windows(len(ids), room, setting.stride(room), direction):
            own = firsts[np.searchsorted(firsts, first) : np.searchsorted(firsts, last)]
            if len(own):
                marks = own - start + len(left) + len(setting.frame.before)
                sequences.append(
                    setting.frame.join(left + ids[start:end] + right)._replace(marks=marks)
                )
        return Encoded(sequences, windowed=len(ids) > room, detail=words.spans)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        labels = np.array([self.setting.label_ids[tag] for tag in item.label], np.int32)
        parts = np.split(labels, np.cumsum([len(one.marks) for one in encoded.sequences]))
        return [
            [one._replace(labels=part, weights=self.setting.weights(part))]
            for one, part in zip(encoded.sequences, parts, strict=False)
        ]

    def losses(self, scores: Array, forward: Forward) -> Array:
        return cross_entropy(forward.read("marks", scores), forward.batch.tables["marks"]["label"])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        text, spans, labels = item.texts[0], encoded.detail, self.setting.spec.labels
        if not spans:
            return {"entities": [], "words": [], "tags": []}
        probabilities = softmax(np.concatenate(outputs, dtype=np.float64), -1)
        tags, sure = [labels[index] for index in probabilities.argmax(-1)], probabilities.max(-1)
        found = [(tag, at, at + 1) for at, tag in enumerate(tags)]
        entities = []
        for label, first, last in entity_spans(tags) if is_entity_scheme(labels) else found:
            start, end = spans[first][0], spans[last - 1][1]
            mean = float(sure[first:last].mean())
            entities.append(
                Entity(start=start, end=end, label=label, text=text[start:end], probability=mean)
            )
        return {"entities": entities, "words": [text[a:b] for a, b in spans], "tags": tags}

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        gold, predicted = [item.label for item in items], [p["tags"] for p in predictions]
        scores = tag_scores(gold, predicted, is_entity_scheme(self.setting.spec.labels))
        used = self.setting.spec.document_context and any(item.document for item in items)
        return scores | {"document_context": used}


def _word_spans(item: Item, encoding: Encoding | None) -> list[tuple[int, int]]:
    """Returns each word's range of characters. The tokenizer finds the words of a raw text."""
    if item.words is not None:
        ends = itertools.accumulate(len(word) + 1 for word in item.words)
        return [(end - 1 - len(word), end - 1) for word, end in zip(item.words, ends, strict=True)]
    assert encoding
    bounds = [*np.flatnonzero([True, *encoding.word_starts[1:]]), len(encoding.ids)]
    spans = (
        trimmed(item.texts[0], encoding.offsets[first][0], encoding.offsets[last - 1][1])
        for first, last in itertools.pairwise(bounds)
        if first < last
    )
    return [(start, end) for start, end in spans if start < end]


def _finds_nothing(report: Values, _: object, predictions: Sequence[Values]) -> str | None:
    if "mcc" in report:  # Plain tags are scored as classes.
        return at_majority_class(report)
    if report["f1"] or not any(each["support"] for each in report["per_class"].values()):
        return None
    found = any(each["entities"] for each in predictions)
    return "none of the entities that it finds is right" if found else "it tags every word O"


TAG = TaskKind(
    schema=schemas.TAG,
    summary="a tag for each word",
    task=Tag,
    hf_task="TokenClassification",
    show=lambda one: "  ".join("{text} [{label}]".format_map(each) for each in one["entities"]),
    recipe=Recipe(epochs=3, batch_size=32, learning_rate=5e-5, length=128),
    plan=with_classes,
    inputs=InputForm(("text", "words"), texts=1, usage='a text (--text), or {"words": [...]}'),
    settings=("stride", "document_context"),
    keeps_unused_labels=True,
    notes=lambda report: [f"document context was {'on' if report['document_context'] else 'off'}"],
    learned_nothing=_finds_nothing,
)
